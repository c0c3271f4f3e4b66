# A small model from scratch, on chains of operations. A thought stands for one step of the trace. See `make proof`.
model: runs/proof/base
output: runs/proof/sft
data: runs/proof/data/train.jsonl
validation: {data: runs/proof/data/validation.jsonl, every: 500, rules: {budget: 80}}
system_prompt: ""
tokens_per_thought: 6
text_share: 0.15
span: {min_steps: 1, max_steps: 16}
batch_size: 32
micro_batch_size: 32
warmup: 0.03
weight_decay: 0.05
save_every: 1000
stages:
  format_activation: {epochs: 1.5, lr: 3.0e-3}  # the arithmetic comes suddenly, and with some seeds late
  hybridlink_activation: {epochs: 1, lr: 3.0e-3}
  self_conditioned: {epochs: 0.4, lr: 1.0e-3, link_lr: 1.0e-3}
