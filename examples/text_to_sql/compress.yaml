# `compress` trains with these keys of `sft`. A narrow link and small batches suit a CPU and 200 replies.
lookahead: {width: 256}
tokens_per_thought: 16
lora: {rank: 64, alpha: 64}
cpu_bf16: true
stages:
  hybridlink_activation: {epochs: 12, batch_size: 8}
  self_conditioned: {epochs: 1, batch_size: 3}
