# SmolLM2-135M on generated word problems, sized for two CPU cores.
model: HuggingFaceTB/SmolLM2-135M-Instruct
output: runs/demo/sft
data: {path: generated, limit: 700}
system_prompt: Use Python.
span: {min_steps: 4, max_steps: 48}
freeze_embeddings: true
batch_size: 6
micro_batch_size: 32
save_every: 1000
stages:
  format_activation: {epochs: 1, lr: 3.0e-4}
  hybridlink_activation: {epochs: 40, limit: 160, lr: 5.0e-3, batch_size: 16}
  self_conditioned: {epochs: 0.12, lr: 5.0e-5, link_lr: 2.0e-4}
