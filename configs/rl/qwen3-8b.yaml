# The paper's HybridRL on math, for one node of 8 H100s.
model: runs/qwen3-8b/sft/final
output: runs/qwen3-8b/rl
data: hf://datasets/togethercomputer/HybridAgent-HybridRL/math.parquet
tools: [python]
python: {requires: [sympy, numpy], timeout: 120, memory_mb: 16384}
steps: 200
prompts_per_step: 64
group_size: 8
minibatches: 8
lr: 1.0e-6
rules: {budget: 5000, max_context: 16888, max_tool_calls: 3, span: {min_steps: 4, max_steps: 180}}
gradient_checkpointing: true
deepspeed: configs/deepspeed/zero3.json
learners: 8
rollout:
  # This back end is the fastest, and holds one copy of the weights. `make gpu-check` times all three on your card.
  backend: vllm_native
  vllm: {gpu_memory_utilization: 0.65}
report_to: [tensorboard]
