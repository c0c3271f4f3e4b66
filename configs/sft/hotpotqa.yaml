# SmolLM2-135M as a search agent. `make hotpotqa DATA=DIR` converts the questions, names the corpus and runs everything.
model: HuggingFaceTB/SmolLM2-135M-Instruct
output: runs/hotpotqa/sft
data: runs/hotpotqa/data/train.jsonl
search: {top_k: 3}
system_prompt: Answer the question.
span: {min_steps: 2, max_steps: 32}
freeze_embeddings: true
batch_size: 8
micro_batch_size: 8
save_every: 10000
stages:
  format_activation: {epochs: 4, lr: 2.0e-4}
  hybridlink_activation: {epochs: 24, lr: 5.0e-3, batch_size: 32}
  self_conditioned: {epochs: 1, lr: 4.0e-5, link_lr: 2.0e-4}
