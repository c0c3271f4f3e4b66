# For `make renumbered-cpu` with --densities: a thought for each number, or for each side of an equation.
# Not by surprisal: on so few templates almost every token is predictable, and the chunks' ends would be noise.
extends: renumbered-cpu-text.yaml
output: runs/renumbered-cpu/hybrid
text_only: false
tokens_per_thought: 5
densities: [3, 5]
span: {min_steps: 1, max_steps: 30}
link_loss_weight: 2
decoder_loss_weight: 0.3
stages:
  format_activation: {epochs: 0.15}
  hybridlink_activation: {epochs: 1.2, lr: 2.0e-4, link_lr: 3.0e-3}
  link_refit: {epochs: 16, limit: 2500}
  self_conditioned: {epochs: 0.06, lr: 1.0e-5, link_lr: 2.0e-5, rounds: 3}
