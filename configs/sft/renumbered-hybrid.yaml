# The same equations as dense thoughts, at three densities.
extends: renumbered-text.yaml
output: runs/renumbered/hybrid
text_only: false
tokens_per_thought: 12
densities: [2, 4, 6]
chunking: surprisal
span: {min_steps: 1, max_steps: 60}
stages:
  format_activation: {epochs: 0.3}
  hybridlink_activation: {epochs: 0.5, lr: 4.0e-4, link_lr: 1.0e-3}
  self_conditioned: {epochs: 0.1, lr: 1.5e-4, link_lr: 3.0e-4, rounds: 3, self_distillation: 1}
