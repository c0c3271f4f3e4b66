WAYS := text terse none continuous paper dense
THOUGHTS_EVAL = --data "$(DATA)" --budget 150 --python.sandbox monty --engine.max-batch 256 --engine.prefill-chunk 4096

.PHONY: thoughts thoughts-small

thoughts: $(CORE)  ## Six ways to think, trained on GSM8K and scored on SVAMP, with the audit: DATA=DIR
	$(NEEDS_DATA)
	$(HYBRIDLINK) data convert "$(DATA)/gsm8k/train.jsonl.gz" --from gsm8k --out runs/thoughts/data/gsm8k.jsonl
	$(HYBRIDLINK) data convert "$(DATA)/mawps/train.jsonl.gz" --from mawps --out runs/thoughts/data/mawps.jsonl
	$(HYBRIDLINK) data generate -n 600 --out runs/thoughts/data/generated.jsonl
	$(RUN) -m benchmarks.thoughts $(foreach name,gsm8k mawps generated,runs/thoughts/data/$(name).jsonl) --out runs/thoughts/data
	set -e; for way in $(WAYS); do $(RUN) train_sft.py --config configs/sft/thoughts-$$way.yaml --nproc 1; done
	$(HYBRIDLINK) eval --model "$(WAYS:%=runs/thoughts/%,)" --task svamp $(THOUGHTS_EVAL) --out runs/thoughts/eval
	set -e; for way in continuous paper dense; do \
		$(HYBRIDLINK) audit --model runs/thoughts/$$way --task svamp --max-samples 500 $(THOUGHTS_EVAL) --out runs/thoughts/$$way; done

thoughts-small: $(CORE)  ## Two of those ways at a size for a CPU, with seconds and the audit: DATA=DIR
	$(NEEDS_DATA)
	$(HYBRIDLINK) data convert "$(DATA)/mawps/train.jsonl.gz" --from mawps --out runs/$@/data/mawps.jsonl
	$(HYBRIDLINK) data generate -n 600 --out runs/$@/data/generated.jsonl
	$(RUN) -m benchmarks.thoughts runs/$@/data/mawps.jsonl runs/$@/data/generated.jsonl --out runs/$@/data
	set -e; for way in text dense; do $(RUN) train_sft.py --config configs/sft/$@-$$way.yaml --nproc 1; done
	$(HYBRIDLINK) eval --model runs/$@/text,runs/$@/dense --task svamp --max-samples 200 $(THOUGHTS_EVAL) --out runs/$@/eval
	$(HYBRIDLINK) audit --model runs/$@/dense --task svamp --max-samples 100 $(THOUGHTS_EVAL) --out runs/$@/dense
