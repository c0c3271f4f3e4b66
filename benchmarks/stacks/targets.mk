.PHONY: bench-stacks

bench-stacks: $(ALL)  ## Time the demo's agent on hf, transformers, vLLM's server and llama.cpp, on a CPU: [MODEL=M]
	bash .ci/install-llama-cpp "$(PY)"
	PATH="$$PATH:$(CURDIR)/.venv-llama.cpp/bin" $(RUN) -m benchmarks.stacks "$(MODEL)" $(ARGS)
