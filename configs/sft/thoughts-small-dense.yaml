# As many positions as thoughts-small-text.yaml.
extends: thoughts-dense.yaml
output: runs/thoughts-small/dense
data: runs/thoughts-small/data/full.jsonl
batch_size: 6
stages:
  format_activation: {epochs: 0.05, lr: 3.0e-4}
  hybridlink_activation: {epochs: 0.2, lr: 3.0e-4, batch_size: 6}
  self_conditioned: {epochs: 0.055, lr: 1.0e-4}
