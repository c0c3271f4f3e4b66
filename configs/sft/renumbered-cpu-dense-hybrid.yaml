# For `make renumbered-cpu` with --densities. It is not learnt at that target's default cost.
extends: renumbered-cpu-text.yaml
output: runs/renumbered-cpu/hybrid
text_only: false
tokens_per_thought: 12
densities: [1, 2, 3]
chunking: surprisal
span: {min_steps: 1, max_steps: 30}
link_loss_weight: 5
decoder_loss_weight: 0.1
stages:
  format_activation: {epochs: 0.4}
  hybridlink_activation: {epochs: 1.2, lr: 1.0e-4, link_lr: 3.0e-3}
  self_conditioned: {epochs: 0.2, lr: 3.0e-5, link_lr: 5.0e-4, rounds: 2}
