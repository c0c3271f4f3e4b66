# No thought: straight to the program.
extends: thoughts-text.yaml
output: runs/thoughts/none
data: runs/thoughts/data/none.jsonl
stages: {format_activation: {epochs: 3.15}}
