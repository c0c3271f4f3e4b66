.PHONY: mawps

mawps: $(CORE)  ## Train on MAWPS and score SVAMP, beside text-only agents: MAWPS=FILE [SVAMP=FILE]
	@test -n "$(MAWPS)" || { echo "error: name the MAWPS file: make mawps MAWPS=FILE" >&2; exit 1; }
	$(HYBRIDLINK) data convert "$(MAWPS)" --from mawps --overwrite --out data/mawps.jsonl --holdout 100
	$(MAKE) sft CONFIG=benchmarks/mawps/sft.yaml NPROC=1
	$(MAKE) sft CONFIG=benchmarks/mawps/sft-text.yaml NPROC=1
	$(MAKE) rl CONFIG=benchmarks/mawps/rl.yaml
	$(MAKE) rl CONFIG=benchmarks/mawps/rl-text.yaml
	$(MAKE) eval TASK=svamp DATA="$(SVAMP)" OUT=runs/mawps/eval ARGS="$(SMALL_EVAL) --engine.max-batch 128" \
		MODEL=$(BASE_MODEL),runs/mawps/text-sft,runs/mawps/text-rl,runs/mawps/hybrid-sft,runs/mawps/hybrid-rl
