# `make thoughts` compares six ways to think, at equal cost: each recipe sends the backbone as many positions.
# Self-conditioning counts twice, and a pass without gradients a third. This one writes its reasoning as text.
model: HuggingFaceTB/SmolLM2-135M-Instruct
output: runs/thoughts/text
data: runs/thoughts/data/full.jsonl
system_prompt: Solve.
text_only: true
freeze_embeddings: true
batch_size: 32
micro_batch_size: 32
warmup: 0.05
save_every: 10000
stages:
  format_activation: {epochs: 2, lr: 5.0e-4}
  self_conditioned: {epochs: 0}
