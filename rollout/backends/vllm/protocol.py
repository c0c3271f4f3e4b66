"""These records pass between a back end and vLLM's workers: how a request starts, and what each step decided.

`Sequence` applies the rules. The device only predicts them for one step, so that it need not wait for the host. Each
report says which state it assumed, and the host discards one that assumed another state than the sequence's.
"""

import itertools
from array import array
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, get_args

import numpy as np

from hybridlink.config.generation import ExitRule
from rollout.engine.sampling import candidates_for, clamp_factor
from rollout.engine.sequence import Mode, Sequence
from rollout.engine.states import STOP

START_KEY = "hybridlink"  # A request's `Start` has this key in its `extra_args`.
EXIT_RULES: tuple[str, ...] = get_args(ExitRule)
IN_SPAN, MAY_EXIT = STOP << 1, STOP << 2  # These bits follow those of a logit mask.
_MOST_STEPS = 1 << 31


@dataclass(frozen=True)
class Vocabulary:
    size: int  # The LM head's rows beyond this size are no tokens.
    anchors: tuple[int, ...]  # An anchor that the model lacks is -1.
    stop_ids: tuple[int, ...] = ()


class Integers(NamedTuple):
    """Each field is a Python number in a request, and a column [rows] in a batch. A step changes the first three."""

    position: Any
    logit_mask: Any = 0  # This mask holds in text. In a span it is the one that will hold afterwards.
    steps: Any = -1  # The open span has taken this many steps; it is -1 in text.
    mask_in_think: Any = 0
    mask_outside: Any = 0
    min_steps: Any = 0
    max_steps: Any = 0
    exit_rule: Any = 0
    top_k: Any = 0  # With 0, all tokens may be sampled.
    seed: Any = 0
    constrained: Any = 0  # With 1, the host sends the allowed tokens before each step.


class Reals(NamedTuple):
    """Each field is a Python number in a request, and an fp32 column [rows] in a batch."""

    temperature: Any = 0.0
    top_p: Any = 1.0
    repetition_penalty: Any = 1.0
    frequency_penalty: Any = 0.0
    presence_penalty: Any = 0.0
    confidence: Any = 1.0


@dataclass(frozen=True)
class Start:
    """A request begins in this state."""

    integers: Integers
    reals: Reals = field(default_factory=Reals)
    thinks: bool = False  # It may take latent steps.
    candidates: int = 0  # Top-k and top-p look at this many of the likeliest tokens.
    top_logprobs: int = 0
    tokens: array = field(default_factory=lambda: array("i"))  # The link and the repetition penalty read them.
    counts: Mapping[int, int] = field(default_factory=dict)  # The frequency and presence penalties read them.


class Report(NamedTuple):
    """A report describes one row's step. Its fields travel in place of the three arrays of vLLM's log-probs."""

    latent: np.ndarray  # These are the bytes of the latent vector.
    logprobs: list[float]  # The first is the chosen token's, or NaN if the output is not finite; the top ones follow.
    integers: list[int]  # The assumed `state_of` comes first, then the ids of the top log-probs, then the chunk.

    @property
    def assumed(self) -> int:
        return self.integers[0]

    @property
    def chunk(self) -> list[int]:
        return [token for token in self.integers[len(self.logprobs) :] if token >= 0]

    def top_logprobs(self, count: int) -> dict[int, float]:
        pairs = zip(self.integers[1 : 1 + count], self.logprobs[1:], strict=False)
        return {token: logprob for token, logprob in pairs if logprob > -np.inf}


Receive = Callable[[Any, Report], None]  # It takes one of vLLM's `EngineCoreOutput`s, and its report.
# For each request id, a function returns the tokens that may come next, as bits [vocabulary / 8].
Constraints = Mapping[str, Callable[[], np.ndarray]]


def state_of(sequence: Sequence) -> int:
    return sequence.logit_mask if sequence.mode is Mode.TEXT else IN_SPAN | MAY_EXIT * sequence.may_exit


def start_of(sequence: Sequence) -> Start:
    """Extreme settings are clamped to where fp32 can compute with them, and they still have the same effect."""
    request, rules, span = sequence.request, sequence.rules, sequence.span
    sampling, in_span = request.sampling, sequence.mode is Mode.LATENT
    steps = sum(1 for _ in itertools.takewhile(lambda token: token < 0, reversed(sequence.ids)))
    mask_outside, mask_in_think = (state.logit_mask for state in sequence.text_states)
    integers = Integers(
        position=len(sequence.ids),
        logit_mask=mask_in_think if in_span else sequence.logit_mask,
        steps=steps if in_span else -1,
        mask_in_think=mask_in_think,
        mask_outside=mask_outside,
        min_steps=min(span.min_steps, _MOST_STEPS),
        max_steps=min(span.max_steps, _MOST_STEPS),
        exit_rule=EXIT_RULES.index(span.exit_rule),
        top_k=min(sampling.top_k, sequence.renderer.size) if sampling.temperature else 0,
        seed=sequence.seed,
        constrained=int(request.allowed_tokens is not None),
    )
    reals = Reals(
        temperature=sampling.temperature and clamp_factor(sampling.temperature),
        top_p=clamp_factor(sampling.top_p) if sampling.temperature else 1.0,
        repetition_penalty=clamp_factor(sampling.repetition_penalty),
        frequency_penalty=request.frequency_penalty,
        presence_penalty=request.presence_penalty,
        confidence=1.0 if sequence.confidence is None else sequence.confidence,
    )
    counts = sequence.token_counts() if request.frequency_penalty or request.presence_penalty else {}
    thinks, candidates = in_span or not rules.text_only, candidates_for(sampling, sequence.renderer.size)
    return Start(integers, reals, thinks, candidates, request.top_logprobs, sequence.tokens[:], counts)
