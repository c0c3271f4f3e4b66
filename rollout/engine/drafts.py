"""The drafter guesses a sequence's next steps for speculative decoding. The next forward pass verifies them.

In text a step is a token. In a merged thought it is a chunk, which is accepted if the sequence then writes just that.
"""

import copy
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from hybridlink.model.devices import training_dtype, upload
from hybridlink.model.hybrid import HybridModel
from hybridlink.model.links.lookahead import LookaheadLink
from rollout.engine.batch import StepPlan
from rollout.engine.graphs import DraftGraphs
from rollout.engine.sampler import Row, token_history
from rollout.engine.sequence import Mode, Sequence

_NGRAM_TOKENS = 7  # An n-gram draft is at most this long.
_LONGEST_MATCH = 8
_DOUBLING_POSITIONS = {"cpu": 16, "cuda": 96}  # About this many more positions double the time of a decode step.
_PRIOR = 4.0  # A sequence's record of accepted drafts starts as if this many steps had gone as estimated.

Guess = tuple[list[int], list[float]]  # Each drafted token has the probability that it follows those before it.


def default_threshold(batch_size: int, device_type: str) -> float:
    """Return the chance of acceptance at which a drafted token repays its position in a batch of this size.

    A position adds a fixed time to the pass, in which the batch would have made about two tokens a sequence. Where a
    token would need better than even odds, the few that remain do not repay the drafting, so the threshold is infinite.
    """
    threshold = 2 * batch_size / (_DOUBLING_POSITIONS.get(device_type, _DOUBLING_POSITIONS["cpu"]) + batch_size)
    return threshold if threshold <= 0.5 else np.inf


def ngram_guess(tokens: np.ndarray) -> Guess:
    """Continue `tokens` as they went on after the latest of the longest earlier matches of their end."""
    ends, length = np.flatnonzero(tokens[:-1] == tokens[-1]), 1
    if not len(ends):
        return [], []
    while length < min(_LONGEST_MATCH, len(tokens) - 1):
        longer = ends[(ends >= length) & (tokens[ends - length] == tokens[-1 - length])]
        if not len(longer):
            break
        ends, length = longer, length + 1
    following = itertools.cycle(tokens[ends[-1] + 1 :][:_NGRAM_TOKENS].tolist())
    # We take a match of n tokens to go on with probability n / (n + 2).
    matches = range(length, length + _NGRAM_TOKENS)
    return [*itertools.islice(following, _NGRAM_TOKENS)], [match / (match + 2) for match in matches]


@dataclass
class Draft:
    steps: list[list[int]]  # Each step writes these tokens.
    vectors: Tensor | None = None  # [steps, hidden]: the inputs that merged steps make

    def add_to(self, plan: StepPlan, sequence: Sequence) -> None:
        """Feed the steps after the sequence's own inputs, and decide what follows each of them."""
        plan.guesses[sequence] = [step[0] if self.vectors is None else -1 for step in self.steps]
        if self.vectors is not None:
            plan.vectors[sequence] = self.vectors
        for ahead, tokens in enumerate(itertools.accumulate(self.steps), 1):
            plan.rows.append(Row(sequence, len(sequence.ids) + ahead, sequence.state(ahead), (*tokens,)))


@dataclass
class _Record:
    """A record counts a sequence's accepted drafted steps, and those that the estimates promised."""

    accepted: float = _PRIOR
    expected: float = _PRIOR


class Drafter:
    def __init__(self, model: HybridModel, threshold: float | None) -> None:
        """A token is drafted if its estimated chance of acceptance reaches `threshold`, or the batch's default."""
        self._model, self._threshold = model, threshold
        self._never_drafted = {*model.renderer.anchors, *model.renderer.stop_ids}  # Nothing after these is accepted.
        shape = model.agent_config and model.agent_config.lookahead
        self._closing = {*shape.closing} if shape else set()
        self._records: WeakKeyDictionary[Sequence, _Record] = WeakKeyDictionary()
        self.graphs: DraftGraphs | None = None
        self.clear()

    def clear(self) -> None:
        """Drop what was derived from the weights."""
        self._cpu_link: LookaheadLink | None = None
        self._hidden: Tensor | None = None
        self._sources: dict[Sequence, tuple[int, int]] = {}

    def remember(self, hidden: Tensor, sources: dict[Sequence, tuple[int, int]]) -> None:
        """Keep a pass's `hidden` [rows, hidden], with the row that chose each sequence's token and its position."""
        self._hidden, self._sources = hidden, sources

    def record(self, sequence: Sequence, accepted: int) -> None:
        self._records[sequence].accepted += accepted

    def eligible(self, sequences: Iterable[Sequence], batch_size: int) -> list[Sequence]:
        """Return those that may draft. Penalties and token masks depend on every earlier token, so they rule it out."""
        if self._threshold_for(batch_size) > 1:
            return []
        return [own for own in sequences if _has_drafter(own) and own.state().is_plain]

    def propose(self, sequences: Iterable[Sequence], batch_size: int) -> dict[Sequence, Draft]:
        """Return the drafts that are worth verifying in a batch of this size."""
        thresholds = {}
        for sequence in self.eligible(sequences, batch_size):
            record = self._records.setdefault(sequence, _Record())
            # The estimates are too high for hot sampling and for unfamiliar text, which the record corrects.
            if (threshold := self._threshold_for(batch_size) * max(1, record.expected / record.accepted)) < 1:
                thresholds[sequence] = threshold
        guesses = {own: ngram_guess(np.array(own.tokens)) for own in thresholds if own.draft == "ngram"}
        guesses |= self._link_guesses({own: value for own, value in thresholds.items() if self._has_state(own)})
        drafts = {}
        for sequence, guess in guesses.items():
            steps: list[list[int]] = []
            for step, chance in self._steps(sequence, guess):
                if chance < thresholds[sequence] or step[0] in self._never_drafted or len(steps) + 1 >= sequence.room:
                    break
                steps.append(step)
                self._records[sequence].expected += chance
            if steps:
                drafts[sequence] = Draft(steps)
        self._merge([draft for sequence, draft in drafts.items() if sequence.is_merging])
        return drafts

    def _steps(self, sequence: Sequence, guess: Guess) -> Iterator[tuple[list[int], float]]:
        """Cut a guess into the steps that the sequence would take. Each has the chance that the draft holds so far."""
        tokens, probabilities = guess
        known = sequence.last_step[1:]  # The link starts at the last step's first token, so it writes these again.
        if tokens[: len(known)] != known:
            return
        step, chance = list[int](), 1.0
        for token, probability in zip(tokens[len(known) :], probabilities[len(known) :], strict=True):
            if step and probability < (sequence.confidence or 0):
                yield step, chance
                step = []
            step, chance = [*step, token], chance * probability
            if not sequence.is_merging or token in self._closing:
                yield step, chance
                step = []

    def _merge(self, drafts: list[Draft]) -> None:
        """Give drafts of merged steps their vectors."""
        model, link = self._model, self._model.lookahead
        if link and drafts:
            chunks = [step + [-1] * (link.max_chunk - len(step)) for draft in drafts for step in draft.steps]
            vectors = link.merge(model.embedder, upload(chunks, model.device)).to("cpu", model.head.weight.dtype)
            for draft, own in zip(drafts, vectors.split([len(draft.steps) for draft in drafts]), strict=True):
                draft.vectors = own

    def _threshold_for(self, batch_size: int) -> float:
        return default_threshold(batch_size, self._model.device.type) if self._threshold is None else self._threshold

    def _has_state(self, sequence: Sequence) -> bool:
        """Tell whether the link can draft: the last pass chose the sequence's last input, and none was added since."""
        return sequence.draft == "link" and self._sources.get(sequence, (0, -1))[1] == len(sequence.ids) - 1

    def _link_guesses(self, thresholds: dict[Sequence, float]) -> dict[Sequence, Guess]:
        if not thresholds:
            return {}
        model, link, sequences = self._model, self._model.lookahead, list(thresholds)
        assert link is not None and self._hidden is not None
        hidden = self._hidden[upload([self._sources[sequence][0] for sequence in sequences], model.device)]
        window = link.window if self.graphs else min(link.window, max(len(sequence.tokens) for sequence in sequences))
        texts = [own.tokens[: len(own.tokens) - len(own.last_step) + 1] for own in sequences]
        history = upload(token_history(texts, window), model.device).long()
        if self.graphs:
            table = self.graphs.run(hidden, history)
        else:
            if hidden.is_cpu:  # A draft need not be exact, and on a CPU that has bf16, that halves the link's time.
                link = self._cpu_link = self._cpu_link or copy.deepcopy(link).to(training_dtype(cpu_bf16=True))
            steps, chances, least = [], torch.ones(len(sequences)), torch.tensor([*thresholds.values()])
            for token, probability in link.steps(model.embedder, hidden, history):
                steps.append(torch.stack([token.float(), probability], dim=1))
                if hidden.is_cpu and not (chances.mul_(probability) >= least).any():
                    break
            table = torch.stack(steps, dim=2)
        rows = zip(sequences, table.tolist(), strict=False)
        return {sequence: ([*map(int, tokens)], probabilities) for sequence, (tokens, probabilities) in rows}


def _has_drafter(sequence: Sequence) -> bool:
    """Only the link can guess where a chunk ends, and it has not learnt to go on from `<latent>`."""
    if sequence.is_merging:
        return sequence.draft == "link" and sequence.ids[-1] < 0
    return sequence.draft != "none" and sequence.mode is Mode.TEXT
