# The paper's HybridSFT, for one node of 8 H100s or, with NNODES=4, for four.
model: Qwen/Qwen3-8B-Base
output: runs/qwen3-8b/sft
data: hf://datasets/togethercomputer/HybridAgent-HybridSFT-v1/train.jsonl
max_length: 16888
batch_size: 16  # on 32 GPUs, half have no example: pass --batch-size 32 there to use them all
micro_batch_tokens: 16888  # no more memory than the longest example takes
span: {min_steps: 4, max_steps: 200}
stages:
  format_activation: {epochs: 1, lr: 7.0e-6}
  hybridlink_activation: {epochs: 1, lr: 2.0e-4}
  self_conditioned: {epochs: 1, lr: 7.0e-6, link_lr: 5.0e-5}
gradient_checkpointing: true
deepspeed: configs/deepspeed/zero2.json
save_every: 200
report_to: [tensorboard]
