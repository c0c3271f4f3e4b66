# The calculations alone, as text.
extends: thoughts-text.yaml
output: runs/thoughts/terse
data: runs/thoughts/data/terse.jsonl
stages: {format_activation: {epochs: 2.55}}
