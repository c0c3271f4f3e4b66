# The toy of `make proof`, stopped when it can do the arithmetic in text, but hardly in thoughts. See `make latent-rl`.
extends: ../chains/sft.yaml
model: runs/latent-rl/base
output: runs/latent-rl/sft
data: runs/latent-rl/data/train.jsonl
validation: {data: runs/latent-rl/data/validation.jsonl, every: 5000}
stages:
  hybridlink_activation: {epochs: 0.25}
  self_conditioned: {epochs: 0}
