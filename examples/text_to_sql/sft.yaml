# SmolLM2-135M learns from the raw logs to think in text and to call the tool. The sizes suit a CPU.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: data/logs.jsonl
output: runs/agent
text_only: true
freeze_embeddings: true
cpu_bf16: true
batch_size: 4
micro_batch_size: 4
stages:
  format_activation: {epochs: 1.5, lr: 3.0e-4}
  self_conditioned: {epochs: 0}
