# The baseline: the same tasks, seeds and reward for the text-only agent.
extends: rl.yaml
model: runs/order-desk/text-sft/final
output: runs/order-desk/text-rl
lr: 5.0e-5
