# `make thoughts-small`: the text and the dense recipe for a CPU, on the short problems and a sixth of the epochs.
extends: thoughts-text.yaml
output: runs/thoughts-small/text
data: runs/thoughts-small/data/full.jsonl
batch_size: 6
stages:
  format_activation: {epochs: 0.33, lr: 3.0e-4}
