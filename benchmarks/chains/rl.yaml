# With the cost reward, the model that `make proof` trained comes to prefer its latent thoughts.
model: runs/proof/sft/final
output: runs/proof
data: runs/proof/data/train.jsonl
validation: {data: runs/proof/data/validation.jsonl, every: 10, rules: {budget: 80}}
steps: 20
prompts_per_step: 16
group_size: 8
minibatches: 1
lr: 5.0e-5
reward: {cost: {}}
rules: {budget: 80}
rollout: {engine: {max_batch: 128}}
save_every: 100
learners: 1  # also on a node with several GPUs, where more would need DeepSpeed
