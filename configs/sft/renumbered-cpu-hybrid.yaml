# A thought for each token. Denser ones are not learnt at this cost.
extends: renumbered-cpu-text.yaml
output: runs/renumbered-cpu/hybrid
text_only: false
span: {min_steps: 1, max_steps: 50}
stages:
  format_activation: {epochs: 0.35}
  hybridlink_activation: {epochs: 40, limit: 1200, lr: 5.0e-3}
  self_conditioned: {epochs: 0}
