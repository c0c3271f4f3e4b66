"""This step turns a pass's hidden states into the next ids, on the device: the LM head, sampling and the link.

Its shapes depend on the batch's bucket alone and the host reads nothing, so all but the head is one CUDA graph.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from hybridlink.model.agent_config import Link
from hybridlink.model.devices import upload
from hybridlink.model.head import complement, maskable_ids, masked
from hybridlink.model.links.lookahead import LookaheadLink
from hybridlink.utils.console import log
from rollout.backends.vllm.protocol import EXIT_RULES, IN_SPAN, MAY_EXIT, Integers, Reals, Start, Vocabulary
from rollout.engine import sampling
from rollout.engine.compiled_backbone import compile_for_any_batch, compiled_link
from rollout.engine.states import END_LATENT, END_THINK, LATENT, STOP, THINK

Program = Callable[[], tuple[Tensor, ...]]
_COSINE, _SAMPLED = map(EXIT_RULES.index, ("cosine", "sampled"))
_SMALLEST_BUCKET = 8


class _Needs(NamedTuple):
    """A batch does only the work that one of its rows asks for, and each combination has its own graph."""

    link: int
    cosine: int
    candidates: int
    top_logprobs: int
    repetition_penalty: int
    count_penalties: int
    constraint: int


class _Choice(NamedTuple):
    tokens: Tensor  # [rows]
    logprobs: Tensor  # [rows]
    exit_logprobs: Tensor  # [rows]: the log-prob of `</latent>`
    exit_draws: Tensor  # [rows]: the random number of the `sampled` exit rule
    top_ids: Tensor  # [rows, top_logprobs]
    top_logprobs: Tensor  # [rows, top_logprobs]


class DeviceStep:
    """Each request has a slot in these tables. Padding, and rows in the middle of a prompt, use the slot `idle`."""

    def __init__(
        self, model: Any, link: Link | None, vocabulary: Vocabulary, slots: int, like: Tensor, captures: bool = False
    ) -> None:
        """`like` [0, hidden] has the model's dtype and device."""
        self.link, self.idle = link, slots
        self._model, self._vocabulary, self._captures, self._device = model, vocabulary, captures, like.device
        self.latents = like.new_zeros(slots + 1, like.size(1))  # A slot's newest vector is its next input.
        self._integers = torch.tensor([Integers(0)] * (slots + 1), device=self._device)
        self._reals = torch.tensor([Reals()] * (slots + 1), dtype=torch.float32, device=self._device)
        self._history = self._integers.new_full((slots + 1, link.window if isinstance(link, LookaheadLink) else 0), -1)
        self._needs = np.zeros((slots + 1, len(_Needs._fields)), dtype=np.int64)
        self._maskable = self._integers.new_tensor(maskable_ids(vocabulary.anchors, vocabulary.stop_ids))
        self._bits = 1 << torch.arange(8, device=self._device, dtype=torch.uint8)
        self._last_id = self._integers.new_zeros(())
        self._arrivals: dict[int, Start] = {}
        self.compile(captures)
        self.free()
        self.reset()

    def compile(self, fuses: bool) -> None:
        """Choose whether `torch.compile` fuses plain sampling and the lookahead link, which have the most kernels."""
        self._sample: Callable[..., Any] = compile_for_any_batch(_sample) if fuses else _sample
        self._lookahead = self.link if isinstance(self.link, LookaheadLink) else None
        if fuses and self._lookahead:
            self._lookahead = compiled_link(self._lookahead)

    def free(self) -> None:
        """Drop the graphs and the large tables. No request may be running."""
        self._seen: Tensor | None = None  # [slots, vocabulary] of bool
        self._counts: Tensor | None = None  # [slots, vocabulary]
        self._allowed: Tensor | None = None  # [slots, vocabulary / 8], a bit for each token
        self._embeddings: Tensor | None = None  # [vocabulary, hidden]; vLLM's own may be split among GPUs
        self._inputs: dict[int, tuple[Tensor, Tensor, Tensor]] = {}
        self._programs: dict[tuple[int, _Needs], Program] = {}
        self._batch = b""
        self._pool: Any = None

    def reset(self) -> None:
        """Number the latent vectors afresh, and drop what was derived from the weights."""
        self._last_id.fill_(self._model.latent_table.first - 1)
        if self._embeddings is not None:
            self.free()

    def add(self, slot: int, start: Start) -> None:
        integers, reals, size = start.integers, start.reals, self._vocabulary.size
        thinks, merges = bool(self.link and start.thinks), isinstance(self.link, LookaheadLink)
        self._arrivals[slot], self._batch = start, b""
        needs = self._needs[slot] = _Needs(
            link=thinks,
            cosine=thinks and not merges and integers.exit_rule == _COSINE,
            candidates=start.candidates,
            top_logprobs=start.top_logprobs and min(_bucket(start.top_logprobs), size),
            repetition_penalty=reals.repetition_penalty != 1,
            count_penalties=bool(reals.frequency_penalty or reals.presence_penalty),
            constraint=integers.constrained,
        )
        if needs.repetition_penalty:
            self._seen = self._table(self._seen, size, torch.bool)
            self._seen[slot].zero_().index_fill_(0, self._upload(start.tokens), True)
        if needs.count_penalties:
            self._counts = self._table(self._counts, size, torch.int32)
            tokens, counts = self._upload([*start.counts]), self._upload([*start.counts.values()])
            self._counts[slot].zero_().index_copy_(0, tokens, counts.int())
        if needs.constraint:
            self._allowed = self._table(self._allowed, -(-size // 8), torch.uint8)
        if (needs.cosine or (thinks and merges)) and self._embeddings is None:
            self._embeddings = self._model.embed_input_ids(torch.arange(size, device=self._device))

    def allow(self, slots: list[int], bits: np.ndarray) -> None:
        """Set the tokens that these slots may sample next. `bits` [slots, vocabulary / 8] is little-endian."""
        assert self._allowed is not None
        self._allowed[self._upload(slots)] = self._upload(bits, np.uint8)

    def __call__(self, slots: np.ndarray, hidden: Tensor) -> tuple[Tensor, ...]:
        """Return the ids [rows], the three arrays of their `Report`s, and 1 for each row that is not idle."""
        count, bucket, size = len(slots), _bucket(len(slots)), self._vocabulary.size
        if bucket not in self._inputs:
            self._inputs[bucket] = (
                self._integers.new_zeros(bucket),
                self.latents.new_zeros(bucket, self.latents.size(1)),
                self.latents.new_zeros(bucket, size),
            )
        if slots.tobytes() != self._batch:  # Most decode steps have the batch of the step before.
            self._program, self._batch = self._prepare(slots, bucket), slots.tobytes()
        _, states, logits = self._inputs[bucket]
        states[:count] = hidden
        logits[:count] = self._model.token_logits(hidden)[:, :size]  # The head may gather from other GPUs.
        # vLLM reads the results on another stream while the next step runs, so they are copies.
        return tuple(part[:count].clone() for part in self._program())

    def _prepare(self, on_host: np.ndarray, bucket: int) -> Program:
        """Write the new requests and the batch's slots to the device, and return the program for this batch."""
        if starts := [*self._arrivals.values()]:
            arrived, window = self._upload([*self._arrivals]), self._history.size(1)
            self._integers[arrived] = self._upload([start.integers for start in starts])
            self._reals[arrived] = self._upload([start.reals for start in starts], np.float32)
            if window:
                tails = [start.tokens[-window:] for start in starts]
                self._history[arrived] = self._upload([[-1] * (window - len(tail)) + [*tail] for tail in tails])
            self._arrivals = {}
        needs, (slots, states, logits) = _Needs(*self._needs[on_host].max(0).tolist()), self._inputs[bucket]
        if (bucket, needs) not in self._programs:
            slots.fill_(self.idle)  # A capture runs the step once.
            self._programs[bucket, needs] = self._captured(functools.partial(self._run, slots, states, logits, needs))
        slots.copy_(self._upload(np.pad(on_host, (0, bucket - len(on_host)), constant_values=self.idle)))
        return self._programs[bucket, needs]

    def _captured(self, run: Program) -> Program:
        if not self._captures:
            return run
        graph, self._pool = torch.cuda.CUDAGraph(), self._pool or torch.cuda.graph_pool_handle()
        try:
            run()  # The kernels must have been compiled and loaded before a capture.
            with torch.cuda.graph(graph, self._pool, capture_error_mode="thread_local"):
                outputs = run()
        except RuntimeError as error:
            log.warning("The sampling step cannot be compiled into a CUDA graph, and runs eagerly: %r", error)
            self._captures = False
            self.compile(False)
            return run

        def replay() -> tuple[Tensor, ...]:
            graph.replay()
            return outputs

        return replay

    def _run(self, slots: Tensor, hidden: Tensor, logits: Tensor, needs: _Needs) -> tuple[Tensor, ...]:
        """Decide each row's next id, and move its slot to the state that its `Sequence` will be in."""
        row, real = Integers(*self._integers[slots].T), Reals(*self._reals[slots].T)
        think, end_think, latent, end_latent = self._vocabulary.anchors
        moved, in_text, may_exit = slots != self.idle, row.steps < 0, row.steps >= row.min_steps
        choice = self._choose(slots, logits, row, real, needs)
        ids, logprobs, steps = choice.tokens, choice.logprobs, row.steps
        vectors, written = hidden[:, :1].contiguous(), ids[:, None]  # `written` [rows, n] holds the step's tokens.
        if needs.link:
            if self._lookahead:
                assert self._embeddings is not None
                embed = functools.partial(F.embedding, weight=self._embeddings)
                history = torch.cat([self._history[slots, 1:], written], dim=1)
                chunk, vectors = self._lookahead.think(embed, hidden, history, real.confidence)
                exits = ids == end_latent
            else:
                assert self.link is not None
                chunk, vectors = torch.full_like(written, -1), self.link(hidden)
                exits, logprobs = self._exit_test(choice, vectors, row, real, needs)
                exits &= may_exit
            at_limit = (row.max_steps > 0) & (row.steps >= row.max_steps)
            thinks = ~in_text & ~at_limit & ~exits & moved
            ids = ids.masked_fill(~in_text, end_latent)
            written = torch.where(thinks[:, None], chunk, F.pad(ids[:, None], (0, chunk.size(1) - 1), value=-1))
            steps = torch.where(thinks | (in_text & (ids == latent) & moved), row.steps + 1, -1)
            ids = torch.where(thinks, self._last_id + thinks.cumsum(0), ids)
            self._last_id += thinks.sum()
            logprobs = torch.where(in_text | vectors.isfinite().all(-1), logprobs, torch.nan)
            self.latents[slots] = vectors.nan_to_num(0, 0, 0)  # The next pass starts before the host sees a NaN.
        self._remember(slots, written, in_text, needs)
        logit_mask = torch.where(in_text & (ids == think), row.mask_in_think, row.logit_mask)
        logit_mask = torch.where(in_text & (ids == end_think), row.mask_outside, logit_mask)
        self._integers[:, :3].index_copy_(0, slots, torch.stack([row.position + 1, logit_mask, steps], dim=1))
        assumed = torch.where(in_text, row.logit_mask, IN_SPAN + MAY_EXIT * may_exit)
        reals = torch.cat([logprobs[:, None], choice.top_logprobs], dim=1)
        integers = torch.cat([assumed[:, None], choice.top_ids, written], dim=1)
        return ids, vectors.view(torch.uint8), reals, integers, moved.int()

    def _choose(self, slots: Tensor, logits: Tensor, row: Integers, real: Reals, needs: _Needs) -> _Choice:
        """Sample a token from `logits` [rows, vocabulary]. In a span of the paper's link it is the head's best one."""
        in_text, logit_mask = row.steps < 0, row.logit_mask * (row.steps < 0)
        samples = in_text
        if isinstance(self.link, LookaheadLink):
            in_span = THINK + END_THINK + LATENT + STOP + END_LATENT * (row.steps < row.min_steps)
            samples, logit_mask = torch.ones_like(in_text), torch.where(in_text, logit_mask, in_span)
        if needs.repetition_penalty:
            assert self._seen is not None
            penalty = torch.where(samples, real.repetition_penalty, 1)
            logits = sampling.penalise(logits.float(), self._seen[slots], penalty)
        if needs.count_penalties:
            assert self._counts is not None
            counts = self._counts[slots] * samples[:, None]
            logits = logits - counts * real.frequency_penalty[:, None] - (counts > 0) * real.presence_penalty[:, None]
        if needs.constraint:
            assert self._allowed is not None
            forbidden = (self._allowed[slots][..., None] & self._bits == 0).flatten(1)[:, : logits.size(1)]
            logits = logits.masked_fill(forbidden & (samples & (row.constrained > 0))[:, None], -torch.inf)
        masked(logits, logit_mask, self._maskable)

        greedy = real.temperature == 0
        settings = real.temperature.masked_fill(greedy, 1), row.top_k * samples, real.top_p.masked_fill(~samples, 1)
        draw = greedy | ~samples, row.seed.contiguous(), row.position.contiguous()
        inputs: list[Any] = [logits, *settings, *draw, self._vocabulary.anchors[-1]]
        filters: list[Any] = [needs.candidates, needs.top_logprobs]
        if logits.dtype == self.latents.dtype and not any(filters):
            return _Choice(*self._sample(*inputs))  # Only this commonest case is compiled.
        return _Choice(*_sample(*inputs, *filters))

    def _exit_test(
        self, choice: _Choice, vectors: Tensor, row: Integers, real: Reals, needs: _Needs
    ) -> tuple[Tensor, Tensor]:
        """Apply the exit rules of the paper's link. Return which rows would exit, and all rows' log-probs."""
        best = choice.tokens
        if needs.cosine:
            assert self._embeddings is not None
            similarities = vectors @ self._embeddings.T / self._embeddings.norm(dim=1).clamp(min=1e-12)
            best = torch.where(row.exit_rule == _COSINE, similarities.argmax(-1), best)
        by_chance = (row.steps >= 0) & (row.exit_rule == _SAMPLED)
        leaves = choice.exit_logprobs.exp() > choice.exit_draws.masked_fill(real.temperature == 0, 0.5)
        logprobs = torch.where(leaves, choice.exit_logprobs, complement(choice.exit_logprobs))
        exits = torch.where(by_chance, leaves, best == self._vocabulary.anchors[-1])
        return exits, torch.where(by_chance, logprobs, choice.logprobs)

    def _remember(self, slots: Tensor, written: Tensor, in_text: Tensor, needs: _Needs) -> None:
        """Add the step's tokens [rows, n], padded with -1, to what the penalties and the lookahead link read."""
        if needs.repetition_penalty:
            assert self._seen is not None
            for tokens in written.T:
                self._seen[slots, tokens.clamp(min=0)] |= tokens >= 0
        if needs.count_penalties:
            assert self._counts is not None
            self._counts[slots, written[:, 0].clamp(min=0)] += in_text
        if needs.link and (window := self._history.size(1)):
            kept = torch.arange(window, device=self._device) + (written >= 0).sum(1, keepdim=True)
            self._history[slots] = torch.cat([self._history[slots], written], dim=1).gather(1, kept)

    def _table(self, table: Tensor | None, columns: int, dtype: torch.dtype) -> Tensor:
        """Return `table`, which is made at its first use, with a row for each slot."""
        return torch.zeros(self.idle + 1, columns, dtype=dtype, device=self._device) if table is None else table

    def _upload(self, values: Any, dtype: type = np.int64) -> Tensor:
        return upload(np.array(values, dtype), self._device)


def _sample(
    logits: Tensor,
    temperature: Tensor,
    top_k: Tensor,
    top_p: Tensor,
    greedy: Tensor,
    seeds: Tensor,
    positions: Tensor,
    end_latent: int,
    candidates: int = 0,
    top_logprobs: int = 0,
) -> tuple[Tensor, ...]:
    """Return the fields of a `_Choice`. All tensors but `logits` [rows, vocabulary] are [rows]."""
    odds = sampling.distribution(logits.float(), temperature, top_k, top_p, candidates)
    tokens = torch.where(greedy, odds.argmax(), odds.draw(seeds, positions))
    top, top_ids = (odds.scaled if top_logprobs else odds.scaled[:, :0]).topk(top_logprobs)
    exits = odds.scaled[:, end_latent] - odds.log_total, sampling.uniform(seeds, positions, 1)[:, 0]
    return tokens, odds.logprob(tokens), *exits, top_ids, top - odds.log_total[:, None]


def _bucket(count: int) -> int:
    return max(_SMALLEST_BUCKET, 1 << (count - 1).bit_length())
