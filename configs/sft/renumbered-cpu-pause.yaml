# The control: as many steps as the thoughts take, all with the same input.
extends: renumbered-cpu-hybrid.yaml
output: runs/renumbered-cpu/pause
pause_tokens: true
stages:
  format_activation: {epochs: 0.1}
  hybridlink_activation: {epochs: 0.3, limit: null, lr: 2.0e-4, link_lr: 1.0e-3}
