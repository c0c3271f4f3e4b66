# SmolLM2-135M as a search agent. `make hotpotqa DATA=DIR` converts the questions, names the corpus and runs everything.
model: HuggingFaceTB/SmolLM2-135M-Instruct
output: runs/hotpotqa/sft
data: runs/hotpotqa/data/train.jsonl
system_prompt: Answer the question.
span: {min_steps: 2, max_steps: 32}
freeze_embeddings: true
batch_size: 3
micro_batch_size: 32
stages:
  format_activation: {epochs: 1, lr: 2.0e-4}
  hybridlink_activation: {epochs: 60, limit: 160, lr: 5.0e-3, batch_size: 16}
  self_conditioned: {epochs: 0.15, lr: 4.0e-5, link_lr: 2.0e-4}
