# SmolLM2-135M on generated word problems, sized for two CPU cores. It learns to think both ways: in text, and densely.
model: HuggingFaceTB/SmolLM2-135M-Instruct
output: runs/demo/sft
data: {path: generated, limit: 700, explain: true}
system_prompt: Use Python.
tokens_per_thought: 6
text_share: 0.55
span: {min_steps: 1, max_steps: 16}
freeze_embeddings: true
batch_size: 4
micro_batch_size: 32
save_every: 1000
stages:
  format_activation: {epochs: 0}
  hybridlink_activation: {epochs: 0.8, lr: 3.0e-4, link_lr: 3.0e-3}
  self_conditioned: {epochs: 0.15, lr: 5.0e-5, link_lr: 3.0e-4}
