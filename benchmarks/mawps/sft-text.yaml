# The baseline: the same examples in the same order, with every thought in text.
extends: sft.yaml
output: runs/mawps/text-sft
text_only: true
