# A thought for each token. Denser ones are not learnt at this cost.
extends: renumbered-cpu-text.yaml
output: runs/renumbered-cpu/hybrid
text_only: false
span: {min_steps: 1, max_steps: 30}
stages:
  format_activation: {epochs: 0.35}
  hybridlink_activation: {epochs: 60, limit: 500, lr: 5.0e-3}
  self_conditioned: {epochs: 0.025, lr: 1.0e-5, link_lr: 5.0e-5}
