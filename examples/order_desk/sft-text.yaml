# The baseline: the same logs in the same order, with every thought in text.
extends: sft.yaml
output: runs/order-desk/text-sft
text_only: true
