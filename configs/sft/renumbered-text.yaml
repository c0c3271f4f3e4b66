# `make renumbered` compares ways to think on word problems with no tool. It scales each recipe's epochs to one cost.
# This one writes its reasoning as text; on other data it is the tersest text, and no thought.
model: HuggingFaceTB/SmolLM2-135M-Instruct
output: runs/renumbered/text
data: runs/renumbered/data/equations.jsonl
system_prompt: Solve.
text_only: true
freeze_embeddings: true
cpu_bf16: true
share_prefixes: true
batch_size: 128
micro_batch_size: 128
warmup: 0.05
save_every: 200
keep_last: 1
stages:
  format_activation: {epochs: 1, lr: 4.0e-4}
  self_conditioned: {epochs: 0}
