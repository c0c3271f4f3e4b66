# For `make renumbered-cpu`. With so small a batch, a higher learning rate undoes what the model knew.
extends: renumbered-text.yaml
output: runs/renumbered-cpu/text
data: runs/renumbered-cpu/data/equations.jsonl
batch_size: 16
micro_batch_size: 16
stages:
  format_activation: {lr: 2.0e-4}
