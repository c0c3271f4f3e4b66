# For one GPU of 24 GB: no vLLM, so that rollouts need only one more copy of the weights.
extends: qwen3-4b.yaml
model: runs/qwen3-4b-lora/sft/final
output: runs/qwen3-4b-lora/rl
lora: {rank: 32, alpha: 64}
lr: 1.0e-5
prompts_per_step: 16
minibatches: 2
micro_batch_tokens: 8192
rules: {max_context: 8192}
deepspeed: null
learners: 1
rollout:
  backend: hf
  engine: {cache_tokens: 20000}
