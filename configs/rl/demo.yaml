# A few GRPO steps on the demo's SFT checkpoint, sized for two CPU cores.
model: runs/demo/sft/final
output: runs/demo
data: {path: generated, limit: 200, seed: 1}
steps: 4
prompts_per_step: 8
group_size: 4
minibatches: 1
micro_batch_tokens: 800
lr: 1.0e-5
temperature: 0.5  # few slips, so what sets a group's episodes apart is how they think
freeze_embeddings: true
rules: {budget: 128, max_context: 512}
learners: 1  # also on a node with several GPUs, where more would need DeepSpeed
reward: {cost: {weight: 1}}  # a right episode earns more, the fewer forward passes it takes
