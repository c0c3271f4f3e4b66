extends: qwen3-8b.yaml
model: runs/qwen3-4b/sft/final
output: runs/qwen3-4b/rl
deepspeed: configs/deepspeed/zero2.json
