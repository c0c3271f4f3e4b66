# `make compress-gpu` takes about 12,000 tokens an update, in one forward pass.
lookahead: {width: 1024, layers: 2, vocabulary: 8192}
lora: {rank: 128, alpha: 128}
batch_size: 48
micro_batch_tokens: 16384
save_every: 500
stages:
  hybridlink_activation: {epochs: 3}
  self_conditioned: {epochs: 1}
