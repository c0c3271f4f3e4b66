# The control: as many steps as the thoughts take, all with the same input.
extends: renumbered-hybrid.yaml
output: runs/renumbered/pause
pause_tokens: true
stages:
  hybridlink_activation: {epochs: 0.75}
  self_conditioned: {epochs: 0, rounds: 1, self_distillation: 0}
