# The baseline: the same questions, answered at once.
extends: sft.yaml
output: runs/hotpotqa/closed-book
data: runs/hotpotqa/data/train.closed-book.jsonl
text_only: true
