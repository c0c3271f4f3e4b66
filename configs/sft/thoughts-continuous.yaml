# Plain continuous thought: all reasoning is latent, and the answer follows it without a program.
extends: thoughts-paper.yaml
output: runs/thoughts/continuous
data: runs/thoughts/data/no-tool.jsonl
stages: {format_activation: {epochs: 1.56}}
