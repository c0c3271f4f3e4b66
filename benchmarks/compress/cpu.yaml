# `make compress` trains a narrow link and a short merge stage, which two cores can afford.
lookahead: {width: 384, layers: 2, vocabulary: 4096}
lora: {rank: 64, alpha: 64}
cpu_bf16: true
micro_batch_tokens: 2048
save_every: 200
stages:
  hybridlink_activation: {epochs: 4, batch_size: 16}
  self_conditioned: {epochs: 1, batch_size: 8}
