# A latent step for up to six tokens of the reasoning, then the program in text.
extends: thoughts-paper.yaml
output: runs/thoughts/dense
tokens_per_thought: 6
span: {min_steps: 1, max_steps: 80}
stages:
  format_activation: {epochs: 0.4}
  hybridlink_activation: {epochs: 1.37, lr: 5.0e-4}
  self_conditioned: {epochs: 0.5, lr: 2.0e-4}
