"""HybridRL runs GRPO on the sampled tokens of hybrid episodes."""
