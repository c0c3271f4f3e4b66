COMPRESSED = $(or $(OUT),runs/$@)
# $(call COMPRESS_SIZES,PROMPTS,MERGE_ROWS,VALIDATION,TEST,TIMED,CONFIDENCES) takes the defaults of those make variables.
COMPRESS_SIZES = --limit $(or $(PROMPTS),$(1)) --sft.stages.self_conditioned.limit $(or $(MERGE_ROWS),$(2)) \
	--validation-size $(or $(VALIDATION),$(3)) --test-size $(or $(TEST),$(4)) --timed $(or $(TIMED),$(5)) \
	--confidences $(or $(CONFIDENCES),$(6))
COMPRESS_DIAL := 0.8,0.9,0.97
COMPRESS_GPU_DIAL := 0.9,0.97
COMPRESS_GPU_MODEL = $(or $(CHAT_MODEL),HuggingFaceTB/SmolLM2-1.7B-Instruct)

.PHONY: compress compress-gpu

compress: $(CORE)  ## SmolLM2-135M learns to answer word problems in fewer passes, on a CPU: DATA=DIR [OUT=DIR]
	$(NEEDS_DATA)
	$(RUN) -m benchmarks.compress.prompts "$(DATA)" "$(COMPRESSED)/prompts.jsonl"
	$(HYBRIDLINK) compress --model "$(or $(CHAT_MODEL),$(BASE_MODEL))" --data "$(COMPRESSED)/prompts.jsonl" --task math \
		--test svamp --test-data "$(DATA)" --budget $(or $(BUDGET),256) --engine.max-batch 128 \
		--sft-config benchmarks/compress/cpu.yaml \
		$(call COMPRESS_SIZES,2000,1000,100,300,12,$(COMPRESS_DIAL)) --out "$(COMPRESSED)" $(ARGS)

compress-gpu: $(ALL)  ## The same for SmolLM2-1.7B and GSM8K on one GPU, with its speed beside vLLM: DATA=DIR [CHAT_MODEL=FOLDER]
	$(NEEDS_DATA)
	$(HYBRIDLINK) compress --model "$(COMPRESS_GPU_MODEL)" --data "$(DATA)" --task gsm8k --samples $(or $(SAMPLES),2) \
		--test gsm8k --test-data "$(DATA)" --budget $(or $(BUDGET),400) --backend vllm_native \
		--engine.max-batch 256 --engine.compile false --sft-config benchmarks/compress/gpu.yaml \
		$(call COMPRESS_SIZES,7500,6000,200,1319,4,$(COMPRESS_GPU_DIAL)) --out "$(COMPRESSED)" $(ARGS)
	$(RUN) -m benchmarks.compress.throughput "$(COMPRESSED)" --model "$(COMPRESS_GPU_MODEL)" --data "$(DATA)" \
		--budget $(or $(BUDGET),400)
