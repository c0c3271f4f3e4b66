"""Text in unpatched vLLM, latent steps in transformers."""
