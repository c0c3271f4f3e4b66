# After renumbered-cpu-digit.yaml: one thought for an equation's left side, and one for each digit of its result.
extends: renumbered-cpu-digit.yaml
model: runs/renumbered-cpu/digit/final
output: runs/renumbered-cpu/equation
tokens_per_thought: 6
chunking: equation
decoder_loss_weight: 0.2
stages:
  hybridlink_activation: {epochs: 1.2, link_lr: 1.5e-3}
