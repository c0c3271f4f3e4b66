"""A user without HybridLink would write these programs on plain transformers. They import nothing of ours.

`python plain.py JOB MODEL ARGUMENT...` runs one of `ask`, `evaluate` and `serve`.
"""

import json
import re
import sys
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

_BATCH = 32
_DTYPE = "bfloat16" if torch.cuda.is_available() else "float32"


class Chat:
    def __init__(self, folder: str) -> None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
        self._model: Any = AutoModelForCausalLM.from_pretrained(folder, dtype=_DTYPE, device_map=device)
        self._tokenizer: Any = AutoTokenizer.from_pretrained(folder, padding_side="left")

    def replies(self, conversations: list[list[dict[str, str]]], tokens: int) -> list[str]:
        inputs = self._tokenizer.apply_chat_template(
            conversations, add_generation_prompt=True, padding=True, return_tensors="pt"
        ).to(self._model.device)
        outputs = self._model.generate(**inputs, max_new_tokens=tokens, do_sample=False)
        return self._tokenizer.batch_decode(outputs[:, inputs["input_ids"].size(1) :], skip_special_tokens=True)


def ask(folder: str, question: str, tokens: str) -> None:
    print(Chat(folder).replies([[{"role": "user", "content": question}]], int(tokens))[0])


def evaluate(folder: str, data: str, tokens: str) -> None:
    """Print a line for each problem. A reply is right if its last number is the answer."""
    chat, rows = Chat(folder), [json.loads(line) for line in Path(data).read_text().splitlines()]
    for batch in (rows[start : start + _BATCH] for start in range(0, len(rows), _BATCH)):
        replies = chat.replies([[{"role": "user", "content": row["question"]}] for row in batch], int(tokens))
        for row, reply in zip(batch, replies, strict=True):
            print(json.dumps({"output": reply, "score": re.findall(r"\d+", reply)[-1:] == [row["answer"]]}))


def serve(folder: str, clients: str, port: str) -> None:
    """This is `transformers serve`, with continuous batching if there are several clients."""
    from transformers.cli.serve import Serve

    batching: dict[str, Any] = {"continuous_batching": True, "cb_num_blocks": 64, "cb_max_batch_tokens": 256}
    Serve(
        folder,
        dtype=_DTYPE,
        host="127.0.0.1",
        port=int(port),
        log_level="error",
        **(batching if int(clients) > 1 else {}),
    )


if __name__ == "__main__":
    {"ask": ask, "evaluate": evaluate, "serve": serve}[sys.argv[1]](*sys.argv[2:])
