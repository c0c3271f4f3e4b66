# For a Ray cluster of four nodes with 8 H100s each.
extends: qwen3-14b.yaml
ray_address: auto
learners: 32
deepspeed: configs/deepspeed/zero3.json
