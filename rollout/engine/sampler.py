"""The sampler turns a sequence's last hidden state into its next input: a token, a latent vector or a span's end.

The device fills one table of decisions, with a row for each sampled position, and the host reads that table once.
"""

import math
from array import array
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hybridlink.errors import RunStopped
from hybridlink.model.devices import upload
from hybridlink.model.head import complement
from hybridlink.model.hybrid import HybridModel
from hybridlink.model.links.lookahead import LookaheadLink
from rollout.engine import sampling
from rollout.engine.logit_processors import process_logits
from rollout.engine.sampling import Distribution
from rollout.engine.sequence import Mode, Sequence
from rollout.engine.states import (
    CONFIDENCE,
    GREEDY,
    IDLE_CONTROLS,
    LOGIT_MASK,
    POSITION,
    SEED,
    TEMPERATURE,
    TOP_K,
    TOP_P,
    State,
)

# These are the columns of the table, in fp32. A merged step's tokens take those from CHUNK on, padded with -1.
TOKEN, LOGPROB, EXIT_LOGPROB, STEP_LOGPROB, EXIT_DRAW, FINITE, CHUNK = range(7)
NOT_FINITE = "the model's output is not finite; its weights are damaged, or its training diverged"


@dataclass(slots=True)
class Row:
    """A row asks for the input at index `position` of a sequence, which is assumed to be in `state` by then."""

    sequence: Sequence
    position: int
    state: State
    draft: tuple[int, ...] = ()  # The sequence is assumed to write these tokens before this row.

    def is_due(self) -> bool:
        """Tell whether the sequence has reached this row as assumed, so that the row's decision is its next input."""
        return len(self.sequence.ids) == self.position and self.sequence.state() is self.state


class Decisions(NamedTuple):
    table: Tensor  # [rows, CHUNK + max_chunk]
    latents: Tensor  # [rows, hidden], in the model's dtype
    history: Tensor | None = None  # [rows, window]: the token history after a merged step, for a pass that runs ahead

    def after(self, history: Tensor | None) -> "Decisions":
        """Return these decisions with `history` [rows, window], to which each row's chunk is appended."""
        if history is None:
            return self
        chunks = self.table[:, CHUNK:].to(history.dtype)
        columns = (chunks >= 0).sum(1, keepdim=True) + torch.arange(history.size(1), device=history.device)
        return self._replace(history=torch.cat([history, chunks], dim=1).gather(1, columns))


class Sampler:
    def __init__(self, model: HybridModel) -> None:
        self._model, self._vocabulary = model, model.renderer.size
        self._directions: Tensor | None = None

    def reset_cache(self) -> None:
        """Drop what was derived from the weights."""
        self._directions = None

    @staticmethod
    def controls(rows: list[Row]) -> np.ndarray:
        """Return each row's sampling settings, as [rows, controls]."""
        controls = np.frombuffer(bytearray().join([row.state.controls for row in rows])).reshape(-1, len(IDLE_CONTROLS))
        controls[:, POSITION] = [row.position for row in rows]
        return controls

    def history(self, rows: list[Row]) -> np.ndarray:
        """Return the rows' token history [rows, window]. It is empty for a row that takes no merged step."""
        assert self._model.lookahead is not None
        window = self._model.lookahead.window
        texts = [row.sequence.tokens[-window:] if row.state.merges else array("i") for row in rows]
        for text, row in zip(texts, rows, strict=True):
            text.extend(row.draft)
        return token_history(texts, window)

    def score(self, hidden: Tensor, controls: Tensor, candidates: int) -> Tensor:
        """Sample a token for every row, in static shapes. Return the table's columns before FINITE."""
        odds = self._distribution(self._model.head.logits(hidden), controls, candidates)
        tokens = torch.where(controls[:, GREEDY] > 0, odds.argmax(), odds.draw(*_counters(controls)))
        return torch.cat([self._scores(odds, tokens), sampling.uniform(*_counters(controls), 1).float()], dim=1)

    def think(
        self,
        hidden: Tensor,
        scores: Tensor,
        controls: Tensor,
        history: Tensor | None,
        link: LookaheadLink | None = None,
    ) -> Decisions:
        """Take a latent step for every row, in static shapes, and complete the table that `score` began.

        `link` is a compiled copy to use in place of the model's.
        """
        model, chunk = self._model, scores[:, :0]
        if history is not None:
            assert model.lookahead is not None
            history = torch.cat([history.long(), scores[:, TOKEN, None].long()], dim=1)
            chunk, latents = (link or model.lookahead).think(model.embedder, hidden, history, controls[:, CONFIDENCE])
        elif model.link is None or model.lookahead:
            latents = torch.zeros_like(hidden)
        else:
            latents = model.think(hidden)
        finite = latents.isfinite().all(1, keepdim=True)
        return Decisions(torch.cat([scores, finite.float(), chunk.float()], dim=1), latents.to(model.head.weight.dtype))

    def decide(self, rows: list[Row], hidden: Tensor, controls: Tensor, history: Tensor | None) -> Decisions:
        """Make the decisions of `score` and `think` eagerly, with the head and the link only where they are needed."""
        model, device = self._model, hidden.device
        sampled, merging = list[int](), list[int]()
        thinking: dict[Callable[[Tensor], Tensor], list[int]] = defaultdict(list)  # The key makes their vectors.
        asking: dict[str, list[int]] = defaultdict(list)  # The key is the exit rule that these rows test.
        for index, row in enumerate(rows):
            sequence, state = row.sequence, row.state
            if state.merges or not state.in_span:
                sampled.append(index)
                merging += [index] * state.merges
            else:
                latent_turn = sequence.request.latent_turn
                thinking[latent_turn.step if latent_turn else model.think].append(index)
                asking[sequence.span.exit_rule] += [index] * state.may_exit

        max_chunk = model.lookahead.max_chunk if model.lookahead else 0
        table = torch.full((len(rows), CHUNK + max_chunk), -1.0, device=device)
        latents = torch.zeros_like(hidden, dtype=model.head.weight.dtype)
        if indices := sampled + asking["head"] + asking["sampled"]:
            own = upload(indices, device)
            table[own, :EXIT_DRAW] = self._score_each([rows[index] for index in indices], hidden[own], controls[own])
        if asking["sampled"]:
            table[:, EXIT_DRAW] = sampling.uniform(*_counters(controls), 1)[:, 0]
        if merging:
            assert history is not None
            own = upload(merging, device)
            used = max(len(rows[index].sequence.tokens) + len(rows[index].draft) for index in merging) + max_chunk
            merged = self.think(hidden[own], table[own, :FINITE], controls[own], history[own, -used:])
            table[own], latents[own] = merged.table, merged.latents
        for step, indices in thinking.items():
            own = upload(indices, device)
            latents[own] = vectors = step(hidden[own]).to(latents.dtype)
            table[own, FINITE] = vectors.isfinite().all(1).float()
        if indices := asking["cosine"]:
            if self._directions is None:
                self._directions = model.token_directions()
            own = upload(indices, device)
            table[own, TOKEN] = (latents[own].to(self._directions) @ self._directions.T).argmax(-1).float()
        return Decisions(table, latents)

    def agrees(
        self, decisions: Decisions, hidden: Tensor, controls: Tensor, history: Tensor | None, tolerance: float
    ) -> bool:
        """Tell whether decisions that a CUDA graph made could have been made without it, rounding apart."""
        model, table, latents = self._model, decisions.table[: len(hidden)], decisions.latents[: len(hidden)].float()
        odds, tokens = self._distribution(model.head.logits(hidden), controls, 0), table[:, TOKEN].long()
        right = torch.ones_like(tokens, dtype=torch.bool)
        if model.lookahead and history is not None:
            chunks = torch.cat([tokens[:, None], table[:, CHUNK + 1 :].long()], dim=1)
            right = self._could_write(chunks, hidden, history, controls[:, CONFIDENCE], tolerance)
            expected = model.lookahead.merge(model.embedder, chunks)
        else:
            expected = self.think(hidden, table[:, :FINITE], controls, None).latents
        slack = 5 * tolerance / controls[:, TEMPERATURE].clamp(max=1)
        excess = table[:, LOGPROB] - odds.logprob(tokens)
        filtered = (controls[:, TOP_K] > 0) | (controls[:, TOP_P] < 1)  # A filter can only raise a log-prob.
        right &= (excess >= -slack) & (filtered | (excess <= slack))
        right &= (controls[:, GREEDY] == 0) | (odds.logprob(tokens) + odds.log_total >= -slack)
        right &= (latents - expected.float()).norm(dim=1) <= tolerance * expected.float().norm(dim=1)
        return bool((right | ~odds.log_total.isfinite() | ~expected.isfinite().all(1)).all())

    def apply(self, row: Row, decision: list[float], latent: Tensor | None) -> None:
        """Give a row's sequence its row of the table, and in a span that row's vector, which the sequence keeps."""
        sequence, state = row.sequence, row.state
        if not math.isfinite(decision[LOGPROB]) or (latent is not None and not decision[FINITE]):
            sequence.fail(RunStopped(NOT_FINITE))
        elif latent is None:
            sequence.append_token(int(decision[TOKEN]), decision[LOGPROB], bool(row.draft))
        elif state.merges:
            chunk = [int(token) for token in decision[CHUNK:] if token >= 0.0]
            sequence.append_chunk(chunk, decision[LOGPROB], latent, bool(row.draft))
        elif state.may_exit and self._exits(sequence, decision):
            sequence.exit_span()
        else:
            sequence.think(latent)

    def _could_write(self, chunks: Tensor, hidden: Tensor, history: Tensor, confidence: Tensor, slack: float) -> Tensor:
        """Tell for each row whether the link writes its chunk, if the link's probabilities may be off by `slack`."""
        link = self._model.lookahead
        assert link is not None
        right, growing = torch.ones_like(chunks[:, 0], dtype=torch.bool), ~link.closes(chunks[:, 0])
        steps = link.steps(self._model.embedder, hidden, torch.cat([history.long(), chunks[:, :1]], dim=1))
        for written, (token, probability) in zip(chunks.T[1:], steps, strict=True):
            # Rounding can make another token win only if this one has at most half the probability.
            joins = (probability >= confidence - slack) & ((written == token) | (probability <= 0.5 + slack))
            right &= ~growing | torch.where(written < 0, probability < confidence + slack, joins)
            growing &= (written == token) & ~link.closes(token)
        return right

    def _exits(self, sequence: Sequence, decision: list[float]) -> bool:
        if sequence.span.exit_rule != "sampled":
            return decision[TOKEN] == self._model.renderer.end_latent
        threshold = decision[EXIT_DRAW] if sequence.request.sampling.temperature else 0.5
        exits = math.exp(decision[EXIT_LOGPROB]) > threshold
        sequence.record_choice(decision[EXIT_LOGPROB if exits else STEP_LOGPROB])
        return exits

    def _distribution(self, logits: Tensor, controls: Tensor, candidates: int) -> Distribution:
        logits = self._model.head.mask_logits(logits, controls[:, LOGIT_MASK].long())
        return sampling.distribution(
            logits, controls[:, TEMPERATURE], controls[:, TOP_K], controls[:, TOP_P], candidates
        )

    def _score_each(self, rows: list[Row], hidden: Tensor, controls: Tensor) -> Tensor:
        logits, sequences = self._model.head.logits(hidden), [row.sequence for row in rows]
        special = [
            (index, own) for index, own in enumerate(sequences) if own.samples_token and not own.state().is_plain
        ]
        for index, sequence in special:
            process_logits(logits[index], sequence)
        odds = self._distribution(logits, controls, max(row.state.candidates for row in rows))
        tokens = odds.argmax()
        if any(sequence.request.sampling.temperature for sequence in sequences):
            tokens = torch.where(controls[:, GREEDY] > 0, tokens, odds.draw(*_counters(controls)))
        for index, sequence in special:
            count = sequence.request.top_logprobs
            if count and sequence.mode is Mode.TEXT:
                values, ids = (odds.scaled[index] - odds.log_total[index]).topk(min(count, self._vocabulary))
                pairs = zip(ids.tolist(), values.tolist(), strict=True)
                sequence.top_logprobs.append({token: value for token, value in pairs if value > -math.inf})
        return self._scores(odds, tokens)

    def _scores(self, odds: Distribution, tokens: Tensor) -> Tensor:
        exit_logprob = odds.scaled[:, self._model.renderer.end_latent] - odds.log_total
        return torch.stack([tokens.float(), odds.logprob(tokens), exit_logprob, complement(exit_logprob)], dim=1)


def token_history(texts: "list[array[int]]", window: int) -> np.ndarray:
    """Return each text's last tokens as [texts, window], right-aligned and padded with -1."""
    history = np.full((len(texts), window), -1, np.int32)
    for row, text in zip(history, texts, strict=True):
        if tokens := text[-window:]:
            row[-len(tokens) :] = tokens
    return history


def _counters(controls: Tensor) -> tuple[Tensor, Tensor]:
    return controls[:, SEED].long(), controls[:, POSITION].long()
