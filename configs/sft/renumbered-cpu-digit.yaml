# After `make renumbered-cpu`: a thought for each digit, from the model that its hybrid's first stage left.
extends: renumbered-cpu-dense-hybrid.yaml
model: runs/renumbered-cpu/hybrid/stages/format_activation
output: runs/renumbered-cpu/digit
tokens_per_thought: 3
densities: []
chunking: digit
decoder_loss_weight: 0.05
stages:
  format_activation: {epochs: 0}
  hybridlink_activation: {epochs: 1.15, lr: 1.5e-4}
  link_refit: {limit: 3000}
  self_conditioned: {epochs: 0}
