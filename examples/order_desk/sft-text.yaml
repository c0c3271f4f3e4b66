# The baseline: the same logs, with every thought in text.
extends: sft.yaml
output: runs/order-desk/text-sft
text_only: true
stages:
  format_activation: {epochs: 3}  # The merging agent also reads each log three times, once in its last stage.
