"""`make proof` and `make choice` use a small untrained model, and problems that it has to think about.

A chain such as `3+4*2-5` is worked from left to right, modulo 7. Its trace restates each step: `3+4=0;0*2=0;0-5=2;`.
"""

import argparse
import hashlib
import itertools
import operator
import random
import string
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from hybridlink.utils.files import write_jsonl

MODULUS = 7
_OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul}
_TAGS = ["<answer>", "</answer>", "\\boxed{", "<python>", "</python>", "<result>", "</result>"]
_TEMPLATE = "{% for m in messages %}{{ m.content }}{{ '?' if m.role == 'user' else eos_token }}{% endfor %}"
# How a trace writes one step.
STEPS = {"full": "{left}{symbol}{right}={value};", "short": "{symbol}{right}{value}", "values": "{value}"}
ROWS = {"train": 30000, "validation": 200, "test": 600}

Row = dict[str, Any]


def write_model(folder: Path, seed: int, tags: Sequence[str] = ()) -> None:
    """Save three Llama layers of width 96, with a token for each character and each tag."""
    from tokenizers import Tokenizer, decoders, models
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, set_seed

    pieces = ["<end>", "<unknown>", *string.digits, *string.ascii_letters, *string.punctuation, " ", "\n", *_TAGS]
    pieces += tags
    tokenizer = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], unk_id=1))
    tokenizer.decoder = decoders.Fuse()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>", chat_template=_TEMPLATE).save_pretrained(
        folder
    )
    sizes = {"hidden_size": 96, "intermediate_size": 192, "num_hidden_layers": 3, "num_attention_heads": 4}
    ids = {"vocab_size": len(pieces), "bos_token_id": None, "eos_token_id": 0}
    set_seed(seed)
    LlamaForCausalLM(LlamaConfig(**sizes, **ids, max_position_embeddings=256, initializer_range=0.06)).save_pretrained(
        folder
    )


def chain(rng: random.Random, length: int, step: str = STEPS["full"]) -> tuple[str, list[str], str]:
    """Return the question, each step of its trace, and the answer. No operand is 0, which would erase the value."""
    value = rng.randrange(MODULUS)
    question, steps = str(value), []
    for _ in range(length):
        left, symbol, right = value, rng.choice([*_OPERATIONS]), rng.randrange(1, MODULUS)
        value = _OPERATIONS[symbol](left, right) % MODULUS
        question += f"{symbol}{right}"
        steps.append(step.format(left=left, symbol=symbol, right=right, value=value))
    return question, steps, str(value)


def thinking(question: str, trace: str, answer: str, latent: bool = True) -> Row:
    thought = f"<latent>{trace}</latent>" if latent and trace else trace
    reply = f"<think>{thought}</think><answer>\\boxed{{{answer}}}</answer>"
    return {"question": question, "rounds": [{"assistant": reply}], "answer": answer}


def write_splits(folder: Path, draw: Callable[[random.Random], Row]) -> None:
    """A question's hash decides its split, and every seed of training gets the same rows."""

    def rows(split: str) -> Iterator[Row]:
        rng = random.Random(split)
        while True:
            row = draw(rng)
            byte = hashlib.sha256(row["question"].encode()).digest()[0]
            if split == ("test" if byte < 48 else "validation" if byte < 64 else "train"):
                yield row

    for split, count in ROWS.items():
        write_jsonl(folder / f"{split}.jsonl", itertools.islice(rows(split), count))


def prepare(parser: argparse.ArgumentParser, argv: list[str]) -> None:
    """Write the untrained model and the problems of `make proof`."""
    parser.add_argument("out", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--trace", choices=[*STEPS, "none"], default="full")
    args = parser.parse_args(argv)

    def draw(rng: random.Random) -> Row:
        question, steps, answer = chain(rng, rng.randint(4, 8), STEPS.get(args.trace, ""))
        return thinking(question, "".join(steps), answer)

    write_model(args.out / "base", args.seed)
    write_splits(args.out / "data", draw)
