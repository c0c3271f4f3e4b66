# `make distill`: SmolLM2-360M-Instruct's own right episodes as dense thoughts, at a size for a CPU.
model: HuggingFaceTB/SmolLM2-360M-Instruct
output: runs/distill/sft
data: runs/distill/traces.jsonl
system_prompt: Solve.
freeze_embeddings: true
cpu_bf16: true
share_prefixes: true
tokens_per_thought: 12
span: {min_steps: 1, max_steps: 5}
link_loss_weight: 0.5
decoder_loss_weight: 0.02
batch_size: 6
micro_batch_size: 6
warmup: 0.05
save_every: 100
keep_last: 1
stages:
  format_activation: {epochs: 0.4, lr: 1.0e-4}
  # Straight to its own thoughts: so short a run on gold ones leaves a model that cannot read what its link writes.
  hybridlink_activation: {epochs: 0}
  self_conditioned: {epochs: 1.3, lr: 7.0e-5, link_lr: 2.0e-3, rounds: 3}
