"""This package holds the decode loop, with its scheduler, KV cache and sampler."""
