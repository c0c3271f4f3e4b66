"""The decode loop, with its scheduler, KV cache and sampler."""
