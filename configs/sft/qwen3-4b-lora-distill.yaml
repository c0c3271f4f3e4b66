# `make distill-qwen3`: Qwen3-4B's own right episodes as dense thoughts, on one GPU of 24 GB.
model: Qwen/Qwen3-4B
output: runs/distill-qwen3/sft
data: runs/distill-qwen3/traces.jsonl
lora: {rank: 64, alpha: 128}
tokens_per_thought: 8
densities: [2, 4]
chunking: surprisal
span: {min_steps: 1, max_steps: 200}
max_length: 4096
batch_size: 16
micro_batch_tokens: 4096
gradient_checkpointing: true
warmup: 0.05
save_every: 200
stages:
  format_activation: {epochs: 0.5, lr: 1.0e-4}
  hybridlink_activation: {epochs: 2, lr: 2.0e-4, link_lr: 5.0e-4}
  self_conditioned: {epochs: 0.5, lr: 1.0e-4, link_lr: 2.0e-4, rounds: 2, self_distillation: 1}
