extends: qwen3-8b.yaml
model: Qwen/Qwen3-4B-Base
output: runs/qwen3-4b/sft
