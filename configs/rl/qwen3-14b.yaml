# A GPU also holds the weights for latent steps and half of vLLM's, so the optimizer goes to the CPU's memory.
extends: qwen3-8b.yaml
model: runs/qwen3-14b/sft/final
output: runs/qwen3-14b/rl
deepspeed: configs/deepspeed/zero3-offload.json
rollout:
  vllm: {tensor_parallel: 2}
  engine: {cache_tokens: 60000}
