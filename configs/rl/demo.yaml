# The demo's SFT checkpoint takes a few GRPO steps. The sizes suit two CPU cores.
model: runs/demo/sft/final
output: runs/demo
data: {path: generated, limit: 200, seed: 1}
steps: 4
prompts_per_step: 8
group_size: 4
minibatches: 1
micro_batch_tokens: 800
lr: 1.0e-5
temperature: 0.5  # The model makes few slips, so a group's episodes differ in how they think.
freeze_embeddings: true
rules: {budget: 128, max_context: 512}
learners: 1  # On a node with several GPUs, more would need DeepSpeed.
reward: {cost: {weight: 1}}  # A right episode earns more, the fewer KV positions it takes.
