python:
  sandbox: auto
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
  corpus: FOLDER/c.jsonl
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
model: m
output: run
seed: 42
lora: null
freeze_embeddings: false
gradient_checkpointing: false
compile: false
cpu_bf16: false
deepspeed: null
max_grad_norm: 1.0
weight_decay: 0.01
save_every: 10
keep_last: 2
validation:
  data:
    path: b.jsonl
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
  every: 50
  generate: true
  rules:
    budget: 4096
    count_tool_tokens: false
    max_context: null
    span:
      exit_rule: null
      min_steps: null
      max_steps: null
    density: null
    text_only: false
    max_tool_calls: 5
    max_calls_per_tool: {}
    at_tool_cap: end
    max_turns: 30
    think_guard: true
    result_guard: true
    loop_window: 64
report_to: []
environment: http://127.0.0.1:1
environment_limits:
  timeout: 60.0
  processes: 4
  max_replies: 30
  max_output_chars: 8000
data:
- path: a.jsonl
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
  budget: null
  max_tool_calls: null
  density: null
  span: null
tools: null
system_prompt: null
steps: 200
prompts_per_step: 64
group_size: 8
minibatches: 8
micro_batch_tokens: 16888
temperature: 1.0
rules:
  budget: 5000
  count_tool_tokens: true
  max_context: 16888
  span:
    exit_rule: null
    min_steps: null
    max_steps: null
  density: null
  text_only: false
  max_tool_calls: 3
  max_calls_per_tool: {}
  at_tool_cap: end
  max_turns: 30
  think_guard: false
  result_guard: false
  loop_window: 64
reward:
  correct: 1.0
  format: 0.0
  tool: 0.0
  bonus_tools: null
  require_latent: null
  cost: null
  functions: []
  deadline: null
lr: 1.0e-06
lr_schedule: constant
warmup_steps: 0
loss: grpo
clip: 0.2
dual_clip: 3.0
grpo:
  average: token
dapo:
  clip_high: 0.28
  overlong_buffer: 0.2
  mask_truncated: false
gspo:
  clip_low: 0.0003
  clip_high: 0.0004
cispo:
  max_ratio: 5.0
kl: 0.0
importance_cap: 2.0
latent_rounds: 0
readability: 0.1
distillation: null
refill: 0
learners: null
rollout:
  backend: hf
  workers: null
  colocate: true
  max_staleness: 0
  overlap: false
  weight_transport: auto
  engine:
    max_batch: 64
    prefill_chunk: null
    cache_tokens: null
    tool_threads: 8
    enforce_eager: false
    compile: true
  vllm:
    tensor_parallel: 1
    gpu_memory_utilization: 0.4
    enforce_eager: false
ray_address: null
