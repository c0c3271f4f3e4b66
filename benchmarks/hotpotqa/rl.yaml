# GRPO with the F1 reward. `make hotpotqa` names the questions, which include those that SFT has not seen.
model: runs/hotpotqa/sft/final
output: runs/hotpotqa/rl
data: [{path: hotpotqa/train.jsonl, scorer: qa}]
steps: 3
prompts_per_step: 6
group_size: 4
minibatches: 1
micro_batch_tokens: 1500
lr: 5.0e-6
freeze_embeddings: true
rules: {budget: 200, count_tool_tokens: false, max_context: 2048}
learners: 1  # also on a node with several GPUs, where more would need DeepSpeed
