# GRPO on the MAWPS checkpoint, sized for two CPU cores.
model: runs/mawps/hybrid-sft/final
output: runs/mawps/hybrid-rl
data:
  - {path: data/mawps.jsonl, weight: 1}
  - {path: generated, seed: 1, weight: 1}
validation: {data: data/mawps.heldout.jsonl, every: 1000, rules: {budget: 200}}
steps: 8
prompts_per_step: 12
group_size: 4
minibatches: 1
micro_batch_tokens: 800
lr: 5.0e-6
freeze_embeddings: true
rules: {budget: 200, max_context: 512}
learners: 1  # also on a node with several GPUs, where more would need DeepSpeed
