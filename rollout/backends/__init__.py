"""These back ends run a model: `hf`, `vllm` and `vllm_native`."""
