# SmolLM2-135M on real word problems. `make mawps MAWPS=FILE SVAMP=FILE` converts them and runs everything.
model: HuggingFaceTB/SmolLM2-135M-Instruct
output: runs/mawps/hybrid-sft
data:
  - path: data/mawps.jsonl
  - {path: generated, limit: 600}  # MAWPS has few comparisons, and few numbers that are beside the point
validation: {data: data/mawps.heldout.jsonl, every: 1000, rules: {budget: 200}}
system_prompt: Use Python.
span: {min_steps: 4, max_steps: 96}
freeze_embeddings: true
batch_size: 6
micro_batch_size: 32
stages:
  format_activation: {epochs: 1, lr: 3.0e-4}
  hybridlink_activation: {epochs: 24, limit: 700, lr: 5.0e-3, batch_size: 32}
  self_conditioned: {epochs: 0.18, lr: 4.0e-5, link_lr: 2.0e-4}
