# The paper's method: a latent step for each token of the reasoning, then the program in text.
extends: thoughts-text.yaml
output: runs/thoughts/paper
text_only: false
span: {min_steps: 4, max_steps: 300}
stages:
  format_activation: {epochs: 1.21}
  hybridlink_activation: {epochs: 2, lr: 5.0e-3, batch_size: 32}
  self_conditioned: {epochs: 0.3, lr: 1.0e-4, link_lr: 5.0e-4}
