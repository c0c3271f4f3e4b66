# The model of `make proof` is shown three strategies at random, on three kinds of problem. See `make choice`.
extends: ../chains/sft.yaml
model: runs/proof/sft/final
output: runs/choice/sft
data: runs/choice/data/train.jsonl
validation: {data: runs/choice/data/validation.jsonl, every: 200, generate: false}
tokens_per_thought: 18
text_share: 0
stages:
  format_activation: {epochs: 0}
  hybridlink_activation: {epochs: 3.5, lr: 2.0e-3}
  self_conditioned: {epochs: 0.3, lr: 2.0e-4, link_lr: 2.0e-4}
