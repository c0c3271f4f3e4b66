"""HybridRL: GRPO on the sampled tokens of hybrid episodes."""
