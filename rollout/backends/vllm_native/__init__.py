"""The back end `vllm_native` generates text and takes latent steps inside unpatched vLLM."""
