# SmolLM2-135M learns from the staff's logs. The sizes suit two CPU cores, and the data makes it a chat checkpoint.
model: HuggingFaceTB/SmolLM2-135M-Instruct
output: runs/order-desk/sft
data: runs/order-desk/data/trajectories.jsonl
link: lookahead
lookahead: {width: 256}
tokens_per_thought: 16  # A call or an answer then fits in one draft.
confidence: 0.99
freeze_embeddings: true
cpu_bf16: true
batch_size: 3
micro_batch_size: 16
stages:
  format_activation: {epochs: 2, lr: 3.0e-4}
  hybridlink_activation: {epochs: 12, batch_size: 8}
  self_conditioned: {epochs: 1, lr: 2.0e-4, hard_labels: true}
