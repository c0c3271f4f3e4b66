"""Text and latent steps both inside unpatched vLLM."""
