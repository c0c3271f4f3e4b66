# GRPO with the F1 reward. `make hotpotqa` names the questions, which include those that SFT has not seen.
model: runs/hotpotqa/sft/final
output: runs/hotpotqa/rl
data: [{path: hotpotqa/train.jsonl, scorer: qa}]
search: {top_k: 3}
steps: 16
prompts_per_step: 24
group_size: 6
minibatches: 2
micro_batch_tokens: 16000
lr: 1.0e-5
freeze_embeddings: true
save_every: 1000
rules: {budget: 200, count_tool_tokens: false, max_context: 2048}
rollout: {engine: {max_batch: 144, prefill_chunk: 8192, cache_tokens: 400000}}
