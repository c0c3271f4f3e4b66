# GRPO on the final state of the database, sized for two CPU cores.
model: runs/order-desk/sft/final
output: runs/order-desk/rl
environment: examples/order_desk/desk.py:OrderDesk
environment_limits: {max_replies: 3}
data: runs/order-desk/data/train.jsonl
validation: {data: runs/order-desk/data/validation.jsonl, every: 4, rules: {budget: 120, max_tool_calls: 3}}
steps: 8
prompts_per_step: 8
group_size: 4
minibatches: 2
micro_batch_tokens: 1200
lr: 2.0e-5  # At 5e-5 a few merged thoughts may stop ending.
freeze_embeddings: true
rules: {budget: 120, count_tool_tokens: false, max_tool_calls: 3, max_context: 640}
save_every: 4
learners: 1  # also on a node with several GPUs, where more would need DeepSpeed
