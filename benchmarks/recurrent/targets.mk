.PHONY: bench-recurrent

bench-recurrent: $(ALL)  ## Time batch 32 on Qwen3.5's shape beside transformers' generate: [ARGS="--layers 4"]
	$(RUN) -m benchmarks.recurrent $(ARGS)
