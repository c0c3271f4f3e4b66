"""The back end `vllm` generates text in unpatched vLLM, and takes latent steps in transformers."""
