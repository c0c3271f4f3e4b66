# A little more of the second stage. `make latent-rl` repeats it on new rows until the toy is half trained.
extends: sft.yaml
model: runs/latent-rl/sft/final
output: runs/latent-rl/start  # each bout has a folder of its own, and the last one's model is copied here
data: runs/latent-rl/data/bout-1.jsonl
warmup: 0.2
stages:
  format_activation: {epochs: 0}
  hybridlink_activation: {epochs: 1, lr: 2.0e-3}
