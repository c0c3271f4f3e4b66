# GRPO trains the compressed agent on the reward function alone. The sizes suit a CPU.
model: runs/compress
output: runs/rl
environment: database.py:Database
reward: {functions: reward.py:correct}
data: data/train.jsonl
steps: 8
prompts_per_step: 8
group_size: 4
minibatches: 2
micro_batch_tokens: 1200
lr: 5.0e-5  # In bf16, a few updates at 1e-5 are lost to rounding.
freeze_embeddings: true
cpu_bf16: true
rules: {budget: 120, count_tool_tokens: false, max_context: 640}
learners: 1  # More learners, as on a node with several GPUs, would need DeepSpeed.
