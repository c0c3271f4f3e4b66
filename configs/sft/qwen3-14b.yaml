extends: qwen3-8b.yaml
model: Qwen/Qwen3-14B-Base
output: runs/qwen3-14b/sft
deepspeed: configs/deepspeed/zero3.json
