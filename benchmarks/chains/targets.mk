SEED ?= 0
PROOF ?= runs/proof
# The options that put a toy's recipe into a folder: $(call TOY,FOLDER,MODEL,OUTPUT)
TOY = --seed $(SEED) --model "$(2)" --output "$(3)" --data "$(1)/data/train.jsonl" --validation.data "$(1)/data/validation.jsonl"
TOY_TEST = --task math --data "$(1)/data/test.jsonl" --budget 100 --engine.max-batch 200 --out "$(1)/eval"

.PHONY: proof

proof: $(CORE)  ## Dense thoughts against text on a small model from scratch, with the audit: [SEED= PROOF=DIR]
	$(RUN) -m benchmarks.chains "$(PROOF)" --seed $(SEED)
	$(RUN) train_sft.py --config benchmarks/chains/sft.yaml --nproc 1 $(call TOY,$(PROOF),$(PROOF)/base,$(PROOF)/sft)
	$(RUN) train_rl.py --config benchmarks/chains/rl.yaml $(call TOY,$(PROOF),$(PROOF)/sft/final,$(PROOF))
	$(HYBRIDLINK) eval --model "$(PROOF)/final" --method text,hybrid $(call TOY_TEST,$(PROOF))
	$(HYBRIDLINK) audit --model "$(PROOF)/final" $(call TOY_TEST,$(PROOF))
