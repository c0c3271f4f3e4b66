"""What a back end tells vLLM's workers about a sequence, and what it hears back.

`Sequence` applies the rules. The device only foresees them for one step, so that it need not wait for the host. Each
report says which state it assumed, and one that assumed another than the sequence's is thrown away.
"""

import itertools
import random
from dataclasses import dataclass
from typing import Any, NamedTuple, get_args

from hybridlink.config.generation import ExitRule
from hybridlink.markup import ANCHORS
from rollout.engine.sequence import Mode, Sequence

START_KEY = "hybridlink"  # in a request's `extra_args`
EXIT_RULES: tuple[str, ...] = get_args(ExitRule)
THINK, END_THINK, LATENT, END_LATENT, THINKING, MAY_EXIT = (1 << bit for bit in range(len(ANCHORS) + 2))
_MOST_STEPS = 1 << 31


@dataclass(frozen=True)
class Vocabulary:
    size: int  # rows of the head beyond it are no tokens
    anchors: tuple[int, ...]  # -1 in a model without them


class Integers(NamedTuple):
    """Python numbers in a request, and a column each in a batch. The first three change from step to step."""

    position: Any
    logit_mask: Any = 0
    steps: Any = -1  # of the open span; -1 in text
    mask_in_think: Any = 0
    mask_outside: Any = 0
    min_steps: Any = 0
    max_steps: Any = 0
    exit_rule: Any = 0
    top_k: Any = 0  # 0 if the row is not truncated by top-p either
    seed: Any = 0


class Reals(NamedTuple):
    temperature: Any = 0.0
    top_p: Any = 1.0
    penalty: Any = 1.0


@dataclass(frozen=True)
class Start:
    """The state in which a request begins."""

    integers: Integers
    reals: Reals


class Report(NamedTuple):
    """What goes with each id. The layout is that of vLLM's log-probs, in whose place it travels."""

    latent: Any  # the bytes of the vector
    logprob: Any  # of the token or the sampled exit choice, in a row of one; NaN if the model's output is not finite
    assumed: Any  # the `state_of` the sequence


def state_of(sequence: Sequence) -> int:
    if sequence.mode is Mode.TEXT:
        return sequence.logit_mask
    return sequence.logit_mask | THINKING | MAY_EXIT * sequence.may_exit


def start_of(sequence: Sequence) -> Start:
    """Extreme settings are brought to where fp32 computes with them, and they still do what they would have."""
    rules, span, sampling, size = sequence.rules, sequence.span, sequence.request.sampling, sequence.renderer.size
    steps = sum(1 for _ in itertools.takewhile(lambda token: token < 0, reversed(sequence.ids)))
    truncates = sampling.temperature and (sampling.top_k or sampling.top_p < 1)
    integers = Integers(
        position=len(sequence.ids),
        logit_mask=sequence.logit_mask,
        steps=steps if sequence.mode is Mode.LATENT else -1,
        mask_in_think=END_LATENT | LATENT * rules.text_only | THINK * rules.think_guard,
        mask_outside=END_LATENT | LATENT | END_THINK * rules.think_guard,
        min_steps=min(span.min_steps, _MOST_STEPS),
        max_steps=min(span.max_steps, _MOST_STEPS),
        exit_rule=EXIT_RULES.index(span.exit_rule),
        top_k=min(sampling.top_k or size, size) if truncates else 0,
        seed=random.Random(sequence.request.seed).getrandbits(63),
    )
    temperature = sampling.temperature and _bounded(sampling.temperature)
    return Start(integers, Reals(temperature, _bounded(sampling.top_p), _bounded(sampling.repetition_penalty)))


def _bounded(value: float) -> float:
    return min(max(value, 1e-12), 1e12)
