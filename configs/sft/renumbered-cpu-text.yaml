# For `make renumbered-cpu`. With so small a batch, a higher learning rate undoes what the model knew.
extends: renumbered-text.yaml
output: runs/renumbered-cpu/text
data: runs/renumbered-cpu/data/equations.jsonl
batch_size: 8
micro_batch_size: 8
stages:
  format_activation: {lr: 1.0e-4}
