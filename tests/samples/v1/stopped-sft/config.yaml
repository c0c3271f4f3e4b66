python:
  sandbox: monty
  command: []
  requires: []
  timeout: 10.0
  memory_mb: 2048
  max_processes: 16
  max_output_chars: 2000
search:
  backend: bm25
  top_k: 5
  max_chars: 500
  corpus: null
  index_dir: null
  url: null
  timeout: 20.0
  retries: 3
  requests_per_minute: null
plugins:
  functions: []
  mcp: []
  timeout: 30.0
  max_output_chars: 2000
  processes: 4
model: base
output: stopped-sft
seed: 42
lora: null
freeze_embeddings: false
gradient_checkpointing: false
deepspeed: null
max_grad_norm: 1.0
weight_decay: 0.0
save_every: 2
keep_last: 2
validation: null
report_to: []
data:
- path: trajectories.jsonl
  config: null
  split: null
  columns: {}
  limit: null
  seed: 0
  weight: null
  scorer: math
text_only: false
tokens_per_thought: 2
text_share: 0.0
system_prompt: Be brief.
span:
  exit_rule: head
  min_steps: 1
  max_steps: 200
max_length: 16888
batch_size: 8
micro_batch_size: 8
warmup: 0.1
stages:
  format_activation:
    epochs: 12.0
    lr: 7.0e-06
    batch_size: null
    limit: null
  hybridlink_activation:
    epochs: 1.0
    lr: 0.0002
    batch_size: null
    limit: null
  self_conditioned:
    epochs: 1.0
    lr: 7.0e-06
    batch_size: null
    limit: null
    link_lr: 5.0e-05
