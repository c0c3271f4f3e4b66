# SmolLM2-135M on the staff's logs, sized for two CPU cores. The data's format makes it a chat checkpoint.
model: HuggingFaceTB/SmolLM2-135M-Instruct
output: runs/order-desk/sft
data: runs/order-desk/data/trajectories.jsonl
span: {min_steps: 4, max_steps: 16}
freeze_embeddings: true
cpu_bf16: true
batch_size: 3
micro_batch_size: 4
save_every: 100
stages:
  format_activation: {epochs: 1, lr: 3.0e-4}
  hybridlink_activation: {epochs: 80, limit: 64, lr: 5.0e-3, batch_size: 16}
  self_conditioned: {epochs: 0.15, lr: 5.0e-5, link_lr: 2.0e-4}
