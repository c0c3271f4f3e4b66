"""The back ends that run a model: `hf`, `vllm` and `vllm_native`."""
