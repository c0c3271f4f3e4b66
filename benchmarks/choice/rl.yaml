# A call is priced above the longest text trace, so the tool is the cheapest strategy only where no other works.
extends: ../chains/rl.yaml
model: runs/choice/sft/final
output: runs/choice/cost
data: runs/choice/data/train.jsonl
validation: {data: runs/choice/data/validation.jsonl, every: 20, rules: {budget: 100}}
python: {sandbox: monty}
steps: 200
lr: 2.0e-4
kl: 0.1  # without it, latent thought is given up everywhere before the model tells the two lengths apart
reward: {cost: {weight: 2, tool_call: 100}}
rules: {budget: 100}
