# vLLM needs most of a GPU for the weights and a cache, so the optimizer goes to the CPU's memory.
extends: qwen3-8b.yaml
model: runs/qwen3-14b/sft/final
output: runs/qwen3-14b/rl
deepspeed: configs/deepspeed/zero3-offload.json
