# SmolLM2-135M on generated word problems, sized for two CPU cores. It learns to think both ways: in text, and densely.
model: HuggingFaceTB/SmolLM2-135M-Instruct
output: runs/demo/sft
data: {path: generated, limit: 700, explain: true}
system_prompt: Use Python.
tokens_per_thought: 6
text_share: 0.55  # so it leans to text, and RL has a preference to change
link_loss_weight: 0.05
span: {min_steps: 1, max_steps: 16}
freeze_embeddings: true
cpu_bf16: true
batch_size: 6
micro_batch_size: 32
save_every: 1000
stages:
  # The task is learnt in text first, where an update is cheapest.
  format_activation: {epochs: 0.72, lr: 3.0e-4}
  # Then straight to its own thoughts: after gold ones, so short a run does not learn to end a span.
  hybridlink_activation: {epochs: 0}
  self_conditioned: {epochs: 0.54, rounds: 3, lr: 2.0e-4, link_lr: 3.0e-3}  # it needs a round for each step
