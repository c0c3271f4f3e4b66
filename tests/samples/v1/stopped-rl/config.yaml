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
model: run/final
output: stopped-rl
seed: 42
lora: null
freeze_embeddings: false
gradient_checkpointing: false
deepspeed: null
max_grad_norm: 1.0
weight_decay: 0.01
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
  budget: null
  max_tool_calls: null
  span: null
tools: null
system_prompt: null
steps: 6
prompts_per_step: 2
group_size: 8
minibatches: 1
micro_batch_tokens: 16888
temperature: 1.0
rules:
  budget: 70
  count_tool_tokens: true
  max_context: 16888
  span:
    exit_rule: null
    min_steps: null
    max_steps: null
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
  format: 1.0
  tool: null
  bonus_tools: null
  require_latent: null
  cost: null
  functions: []
lr: 1.0e-06
clip: 0.2
dual_clip: 3.0
kl: 0.0
importance_cap: 2.0
refill: 0
learners: null
rollout:
  backend: hf
  workers: null
  colocate: true
  overlap: false
  engine:
    max_batch: 64
    prefill_chunk: 1024
    cache_tokens: null
    tool_threads: 8
  vllm:
    tensor_parallel: 1
    gpu_memory_utilization: 0.4
    enforce_eager: false
ray_address: null
