# `make distill`: SmolLM2-360M-Instruct's own right episodes as dense thoughts, at a size for a CPU.
model: HuggingFaceTB/SmolLM2-360M-Instruct
output: runs/distill/sft
data: runs/distill/traces.jsonl
system_prompt: Solve.
freeze_embeddings: true
cpu_bf16: true
tokens_per_thought: 6
densities: [3]
chunking: surprisal
span: {min_steps: 1, max_steps: 200}
batch_size: 8
micro_batch_size: 8
warmup: 0.05
save_every: 25
keep_last: 1
stages:
  format_activation: {epochs: 1, lr: 1.0e-4}
  hybridlink_activation: {epochs: 3, lr: 2.0e-4, link_lr: 1.0e-3}
  self_conditioned: {epochs: 1, lr: 5.0e-5, link_lr: 2.0e-4, rounds: 2}
