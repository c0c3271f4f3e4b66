# For a Ray cluster of four nodes with 8 H100s each.
extends: qwen3-8b.yaml
ray_address: auto
learners: 32
