# The baseline: the same prompts, seeds and rewards for the text-only agent.
extends: rl.yaml
model: runs/mawps/text-sft/final
output: runs/mawps/text-rl
