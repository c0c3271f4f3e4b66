# SmolLM2-135M learns generated word problems, in text and in merged thoughts. The sizes suit two CPU cores.
model: HuggingFaceTB/SmolLM2-135M-Instruct
output: runs/demo/sft
data: {path: generated, limit: 1280, explain: true}
system_prompt: Use Python.
link: lookahead
lookahead: {width: 256}
tokens_per_thought: 16  # A call or an answer then fits in one draft.
confidence: 0.99  # At 0.9 the link sometimes chooses the operation, which the backbone does better.
text_share: 0.3  # The model then samples either way, so RL has a choice to shape.
freeze_embeddings: true
cpu_bf16: true
batch_size: 6
micro_batch_size: 32
save_every: 10000
stages:
  format_activation: {epochs: 0.25, lr: 3.0e-4}  # The last stage goes on learning the task, mostly from other rows.
  hybridlink_activation: {epochs: 10, limit: 460, batch_size: 12}
  self_conditioned: {epochs: 1, limit: 460, batch_size: 4, lr: 2.0e-4, hard_labels: true}
