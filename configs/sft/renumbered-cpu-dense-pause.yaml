# The control of the dense thoughts.
extends: renumbered-cpu-dense-hybrid.yaml
output: runs/renumbered-cpu/pause
pause_tokens: true
stages:
  hybridlink_activation: {epochs: 1.45}
  link_refit: {epochs: 0}
  self_conditioned: {epochs: 0, rounds: 1}
