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
  titles: true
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
model: start
output: surprisal
seed: 42
lora: null
freeze_embeddings: false
gradient_checkpointing: false
compile: false
cpu_bf16: false
deepspeed: null
max_grad_norm: 1.0
weight_decay: 0.0
save_every: 1000
keep_last: 2
validation: null
report_to: []
data:
- path: trajectories.jsonl
  config: null
  split: null
  columns: {}
  decimals: auto
  limit: null
  seed: 0
  explain: false
  weight: null
  scorer: math
  max_unusable: 0.1
link_loss_weight: 1.0
decoder_loss_weight: null
text_only: false
tokens_per_thought: 4
densities:
- 2
- 4
chunking: surprisal
pause_tokens: false
text_share: 0.0
system_prompt: Be brief.
span:
  exit_rule: head
  min_steps: 1
  max_steps: 200
max_length: 16888
batch_size: 8
micro_batch_size: 8
micro_batch_tokens: null
share_prefixes: false
warmup: 0.1
stages:
  format_activation:
    epochs: 0.0
    lr: 7.0e-06
    batch_size: null
    limit: null
  hybridlink_activation:
    epochs: 150.0
    lr: 0.01
    batch_size: null
    limit: null
    link_lr: null
  link_refit:
    epochs: 0.0
    lr: 0.003
    batch_size: null
    limit: null
  self_conditioned:
    epochs: 3.0
    lr: 1.0e-05
    batch_size: null
    limit: null
    link_lr: 1.0e-05
    rounds: 2
    self_distillation: 1.0
