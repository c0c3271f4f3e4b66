DISTILLED = $(or $(OUT),runs/$@)
# Asked to box its answer, so small a model rambles, and is seldom right.
BRIEFLY = --instruction "Explain briefly."

# $(call DISTILL,MODEL,RECIPE,TRAINING PROBLEMS AND SAMPLING,TEST PROBLEMS,OPTIONS OF ALL GENERATION,OF THE EVALUATION ALONE)
define DISTILL
$(NEEDS_DATA)
test -f "$(DISTILLED)/traces.jsonl" || \
	$(HYBRIDLINK) data distill $(3) --model "$(1)" $(5) $(DISTILL_ARGS) --out "$(DISTILLED)/traces.jsonl"
$(HYBRIDLINK) sft --config $(2) --model "$(1)" --data "$(DISTILLED)/traces.jsonl" --output "$(DISTILLED)/sft" --nproc 1 $(SFT_ARGS)
$(HYBRIDLINK) eval --model "$(1),$(DISTILLED)/sft" $(4) $(5) $(6) $(EVAL_ARGS) --out "$(DISTILLED)/eval"
test -f "$(DISTILLED)/eval/audit.json" || \
	$(HYBRIDLINK) audit --model "$(DISTILLED)/sft" $(4) $(5) $(EVAL_ARGS) --out "$(DISTILLED)/eval"
$(HYBRIDLINK) report "$(DISTILLED)" --name "$(1)=before" --name "$(DISTILLED)/sft=after"
endef

.PHONY: distill distill-qwen3

distill: $(CORE)  ## From SmolLM2-360M-Instruct to a hybrid agent with no traces, on MAWPS and SVAMP: DATA=DIR [OUT=DIR]
	$(call DISTILL,$(or $(CHAT_MODEL),HuggingFaceTB/SmolLM2-360M-Instruct),configs/sft/distill.yaml,\
		"$(DATA)/mawps/train.jsonl.gz" --columns question=question_text --limit 1000 $(BRIEFLY) --budget 100 \
		--samples 2 --keep 2 --temperature 0.5 --share 1 --span.max-steps 32,\
		--task svamp --data "$(DATA)" --max-samples 300 --budget 256,,$(BRIEFLY))

distill-qwen3: $(CORE)  ## From Qwen3-4B to a dense-thought agent and its audit, on GSM8K and one GPU: DATA=DIR [OUT=DIR]
	$(call DISTILL,$(or $(CHAT_MODEL),Qwen/Qwen3-4B),configs/sft/qwen3-4b-lora-distill.yaml,\
		"$(DATA)" --task gsm8k --samples 2 --share 0.9 --span.max-steps 400,\
		--task gsm8k --data "$(DATA)" --max-samples 500,--budget 3500 --temperature 0.6 --top-p 0.95)
