# After renumbered-cpu-equation.yaml: its link is fitted again on every row, since rare chunks, such as decimals, need them.
extends: renumbered-cpu-equation.yaml
model: runs/renumbered-cpu/equation/final
output: runs/renumbered-cpu/refit
stages:
  hybridlink_activation: {epochs: 0}
  link_refit: {epochs: 10, limit: null}
