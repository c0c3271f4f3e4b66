.PHONY: async-rl

async-rl: $(CORE)  ## Steps an hour and reward of asynchronous against synchronous RL, on a toy: [ARGS="--seed 1"]
	CUDA_VISIBLE_DEVICES= $(RUN) -m benchmarks.async_rl runs/async-rl $(ARGS)
