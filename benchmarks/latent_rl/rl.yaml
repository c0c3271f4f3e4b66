# Rewards alone improve the half-trained toy's thoughts. `make latent-rl` also runs it with `--latent-rounds 0`.
model: runs/latent-rl/start/final
output: runs/latent-rl/trained
data: runs/latent-rl/data/problems.jsonl
validation: {data: runs/latent-rl/data/validation.jsonl, every: 40, rules: {budget: 40}}
steps: 80
prompts_per_step: 32
group_size: 4  # a group's episodes share their thoughts, so more problems teach more than larger groups
minibatches: 1
lr: 1.0e-4
lr_schedule: linear
latent_rounds: 3
rules: {budget: 40, span: {exit_rule: sampled}}
learners: 1  # also on a node with several GPUs, where more would need DeepSpeed
rollout: {workers: 1, engine: {max_batch: 128}}
save_every: 20
