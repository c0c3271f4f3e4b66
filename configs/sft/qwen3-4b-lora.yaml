# For one GPU of 24 GB. The learning rates are usual ones for LoRA, not the paper's.
extends: qwen3-4b.yaml
output: runs/qwen3-4b-lora/sft
lora: {rank: 32, alpha: 64}
deepspeed: null
max_length: 8192
micro_batch_tokens: 8192
stages:
  format_activation: {lr: 1.0e-4}
  self_conditioned: {lr: 1.0e-4}
