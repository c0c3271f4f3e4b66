"""These are the sizes of the models and of the work, for a GPU and for `SMALL=1`."""

import random
import string
from dataclasses import dataclass

from hybridlink.markup import ANCHORS

# The vocabulary is the bytes, then words, then these, then spare rows.
SPECIAL = ("<|endoftext|>", "<|im_start|>", "<|im_end|>", *ANCHORS)


def word(number: int) -> str:
    """Return four letters after a space, which the tokenizer takes as one token."""
    return " " + "".join(string.ascii_lowercase[number // 26**place % 26] for place in range(4))


@dataclass(frozen=True)
class Shape:
    """These sizes describe a Qwen3 with tied embeddings."""

    width: int
    mlp: int
    layers: int
    heads: int
    kv_heads: int = 8
    head_dim: int = 128
    vocabulary: int = 151_936
    tokens: int = 151_669  # The rest of the vocabulary is spare rows.
    stretch: tuple[int, int] = (20, 60)  # A stretch of text or of latent steps has a length in this range.

    @property
    def word_ids(self) -> range:
        return range(256, self.tokens - len(SPECIAL))

    def id_of(self, special: str) -> int:
        return self.word_ids.stop + SPECIAL.index(special)


@dataclass(frozen=True)
class Workload:
    sequences: int
    shared: int  # All prompts begin with the same tokens, this many, as with a system prompt.
    own: tuple[int, int]  # A prompt's further tokens number in this range, and most are near its low end.
    passes: int

    def own_lengths(self) -> list[int]:
        rng, (least, most) = random.Random(0), self.own
        return [least + int((most - least) * rng.random() ** 2) for _ in range(self.sequences)]


@dataclass(frozen=True)
class Scale:
    name: str
    generating: Shape  # The back ends and the weight sync are timed on this shape.
    training: Shape  # This shape is smaller, as its optimizer has to fit on one GPU.
    workloads: dict[str, Workload]
    checked: Workload  # These greedy episodes are compared with transformers.
    context: int
    cache_tokens: int
    prompt: int  # A training example has this many prompt tokens.
    reply: int
    batch: int  # An update has this many examples.
    micro_batch: int  # It is at most a quarter of `batch`.
    runs: int  # A workload runs at most this often.

    @property
    def length(self) -> int:
        return self.prompt + self.reply

    @property
    def largest_batch(self) -> int:
        return max(workload.sequences for workload in self.workloads.values())


FULL = Scale(
    name="full",
    generating=Shape(2560, 9728, 36, 32),  # Qwen3-4B
    training=Shape(2048, 6144, 28, 16),  # Qwen3-1.7B
    workloads={
        "64": Workload(64, 480, (32, 32), 256),
        "uneven": Workload(48, 480, (20, 4264), 256),
        "1": Workload(1, 480, (32, 32), 256),
        "256": Workload(256, 480, (32, 32), 256),
    },
    checked=Workload(6, 100, (4, 1200), 200),
    context=8192,
    cache_tokens=120_000,
    prompt=500,
    reply=1000,
    batch=36,
    micro_batch=3,
    runs=4,
)

_TINY = Shape(128, 256, 2, 4, kv_heads=2, head_dim=32, vocabulary=1088, tokens=1080, stretch=(4, 10))
SMALL = Scale(
    name="small",
    generating=_TINY,
    training=_TINY,
    workloads={
        "64": Workload(4, 40, (4, 4), 16),
        "uneven": Workload(3, 40, (2, 100), 16),
        "1": Workload(1, 40, (4, 4), 16),
        "256": Workload(8, 40, (4, 4), 16),
    },
    checked=Workload(3, 40, (2, 60), 28),
    context=256,
    cache_tokens=4096,
    prompt=24,
    reply=40,
    batch=8,
    micro_batch=2,
    runs=1,
)
