"""From a pass's hidden states to the next ids, on the device: the head, sampling, the link and the exit test."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from hybridlink.model.head import complement
from hybridlink.model.link import HybridLink
from hybridlink.utils.console import log
from rollout.backends.vllm import sampling
from rollout.backends.vllm.protocol import EXIT_RULES, MAY_EXIT, THINKING, Integers, Reals, Report, Start, Vocabulary

_COSINE, _SAMPLED = map(EXIT_RULES.index, ("cosine", "sampled"))
_SMALLEST_BUCKET = 8


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """From pageable memory, a copy would wait for the stream."""
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


class _Needs(NamedTuple):
    """The work that some row of a batch asks for."""

    draws: int
    ranks: int  # of the likeliest tokens that top-k and top-p look at
    penalty: int
    cosine: int


class DeviceStep:
    """Each request has a slot. Rows in the middle of a prompt, and padding, all use the slot `idle`.

    With `static`, shapes depend on the batch's bucket alone and the host reads nothing, so that with `captures` all but
    the head is one CUDA graph. Without it, the head runs only on the rows that need it.
    """

    def __init__(
        self,
        model: Any,
        link: HybridLink | None,
        vocabulary: Vocabulary,
        slots: int,
        like: Tensor,
        static: bool,
        captures: bool = False,
    ) -> None:
        self.link, self.idle = link, slots
        self._model, self._vocabulary, self._static, self._captures = model, vocabulary, static, captures
        self._device, self._columns = like.device, -(-vocabulary.size // sampling.BLOCK) * sampling.BLOCK
        self.latents = like.new_zeros(slots + 1, like.size(1))  # each slot's newest, which is its next input
        self._integers = torch.tensor([Integers(0)] * (slots + 1), device=self._device)
        self._reals = torch.tensor([Reals()] * (slots + 1), dtype=torch.float32, device=self._device)
        self._needs = np.zeros((slots + 1, len(_Needs._fields)), dtype=np.int64)
        self._anchors = self._integers.new_tensor(vocabulary.anchors if min(vocabulary.anchors) >= 0 else [])
        self._bits = 1 << torch.arange(len(self._anchors), device=self._device)
        self._last_id = self._integers.new_zeros(())
        self._arrivals: dict[int, Start] = {}
        self.free()
        self.reset()

    def free(self) -> None:
        """Drop the large buffers, when no request is running."""
        self._seen: Tensor | None = None
        self._directions: Tensor | None = None
        self._inputs: dict[int, tuple[Tensor, Tensor, Tensor]] = {}
        self._programs: dict[tuple[int, _Needs], Callable[[], tuple[Tensor, ...]]] = {}
        self._pool: Any = None

    def reset(self) -> None:
        """Number the latent vectors afresh, and drop what was derived from the weights."""
        self._last_id.fill_(self._model.latent_table.first - 1)
        if self._directions is not None:
            self.free()

    def add(self, slot: int, start: Start, prompt: list[int]) -> None:
        integers, reals, size = start.integers, start.reals, self._vocabulary.size
        self._arrivals[slot] = start
        needs = self._needs[slot] = _Needs(
            draws=reals.temperature > 0,
            ranks=integers.top_k and min(_bucket(integers.top_k), size),
            penalty=reals.penalty != 1,
            cosine=bool(self.link) and integers.exit_rule == _COSINE,
        )
        if needs.penalty:
            if self._seen is None:
                self._seen = torch.zeros(self.idle + 1, self._columns, dtype=torch.bool, device=self._device)
            tokens = torch.tensor([token for token in prompt if token < size], dtype=torch.long)
            self._seen[slot].zero_().index_fill_(0, to_device(tokens, self._device), True)
        if needs.cosine and self._directions is None:
            self._directions = F.normalize(self._model.embed_input_ids(torch.arange(size, device=self._device)), dim=-1)

    def __call__(self, slots: np.ndarray, hidden: Tensor) -> tuple[Tensor, Report, Tensor]:
        """The ids, their report, and 1 for each row that is not idle."""
        self._seat_arrivals()
        needs = _Needs(*self._needs[slots].max(0).tolist())
        ids, *report, moved = (self._in_bucket if self._static else self._sparing_the_head)(slots, hidden, needs)
        return ids, Report(*report), moved

    def _seat_arrivals(self) -> None:
        if starts := self._arrivals:
            slots = to_device(torch.tensor([*starts]), self._device)
            self._integers[slots] = to_device(torch.tensor([one.integers for one in starts.values()]), self._device)
            reals = torch.tensor([one.reals for one in starts.values()], dtype=torch.float32)
            self._reals[slots] = to_device(reals, self._device)
            self._arrivals = {}

    def _sparing_the_head(self, on_host: np.ndarray, hidden: Tensor, needs: _Needs) -> tuple[Tensor, ...]:
        slots, size = to_device(torch.from_numpy(on_host), self._device), self._vocabulary.size
        row = Integers(*self._integers[slots].T)
        asks = (row.steps < 0) | ((row.steps >= row.min_steps) & (row.exit_rule != _COSINE))
        tokens, logprobs = torch.zeros_like(slots), self._reals.new_zeros(len(slots))
        if len(rows := (asks & (slots != self.idle)).nonzero()[:, 0]):
            logits = self._model.token_logits(hidden[rows])[:, :size].float()
            logits = F.pad(logits, (0, self._columns - size), value=-torch.inf)
            tokens[rows], logprobs[rows] = self._choose(slots[rows], logits, needs)
        return self._advance(slots, hidden, tokens, logprobs, needs)

    def _in_bucket(self, on_host: np.ndarray, hidden: Tensor, needs: _Needs) -> tuple[Tensor, ...]:
        count, bucket, size = len(on_host), _bucket(len(on_host)), self._vocabulary.size
        if bucket not in self._inputs:
            self._inputs[bucket] = (
                self._integers.new_zeros(bucket),
                self.latents.new_zeros(bucket, self.latents.size(1)),
                self._reals.new_full((bucket, self._columns), -torch.inf),
            )
        slots, states, logits = self._inputs[bucket]
        if (bucket, needs) not in self._programs:
            slots.fill_(self.idle)  # a capture runs the step once
            self._programs[bucket, needs] = self._captured(functools.partial(self._run, slots, states, logits, needs))
        padded = np.pad(on_host, (0, bucket - count), constant_values=self.idle)
        slots.copy_(to_device(torch.from_numpy(padded), self._device))
        states[:count] = hidden
        logits[:count, :size] = self._model.token_logits(hidden)[:, :size]  # it may gather from other GPUs
        # Copies, as vLLM reads them on another stream while the next step runs.
        return tuple(part[:count].clone() for part in self._programs[bucket, needs]())

    def _captured(self, run: Callable[[], tuple[Tensor, ...]]) -> Callable[[], tuple[Tensor, ...]]:
        if not self._captures:
            return run
        run()  # cuBLAS and the kernels must have loaded before a capture
        graph, self._pool = torch.cuda.CUDAGraph(), self._pool or torch.cuda.graph_pool_handle()
        try:
            with torch.cuda.graph(graph, self._pool, capture_error_mode="thread_local"):
                outputs = run()
        except RuntimeError as error:
            log.warning("The sampling step cannot be captured as a CUDA graph, and runs without one: %r", error)
            self._captures = False
            return run

        def replay() -> tuple[Tensor, ...]:
            graph.replay()
            return outputs

        return replay

    def _run(self, slots: Tensor, hidden: Tensor, logits: Tensor, needs: _Needs) -> tuple[Tensor, ...]:
        return self._advance(slots, hidden, *self._choose(slots, logits, needs), needs)

    def _choose(self, slots: Tensor, logits: Tensor, needs: _Needs) -> tuple[Tensor, Tensor]:
        """Tokens and their log-probs. In a span the token is `</latent>` if the head ends it, and another if not."""
        row, real = Integers(*self._integers[slots].T), Reals(*self._reals[slots].T)
        in_text, greedy, end = row.steps < 0, real.temperature == 0, self._vocabulary.anchors[-1]
        if needs.penalty:
            assert self._seen is not None
            logits = sampling.penalise(logits, self._seen[slots], torch.where(in_text, real.penalty, 1))
        masked = (row.logit_mask * in_text)[:, None] & self._bits > 0
        logits.index_copy_(1, self._anchors, logits.index_select(1, self._anchors).masked_fill(masked, -torch.inf))
        if needs.draws:
            logits = logits / torch.where(greedy, 1, real.temperature)[:, None]
        if needs.ranks:
            logits = sampling.truncate(logits, row.top_k * in_text, real.top_p, needs.ranks)
        probabilities = logits.softmax(-1)
        best, tokens = logits.max(-1)
        normaliser = best - probabilities.gather(1, tokens[:, None])[:, 0].log()
        threshold: Tensor | float = 0.5
        if needs.draws:
            noise = sampling.uniform(row.seed, row.position, 1 + self._columns // sampling.BLOCK + sampling.BLOCK)
            tokens = torch.where(in_text & ~greedy, sampling.draw(probabilities, noise[:, 1:]), tokens)
            threshold = torch.where(greedy, 0.5, noise[:, 0])
        logprobs = logits.gather(1, tokens[:, None])[:, 0] - normaliser
        if self.link:
            by_chance, leave = ~in_text & (row.exit_rule == _SAMPLED), logits[:, end] - normaliser
            leaves = leave.exp() > threshold
            tokens = torch.where(by_chance, torch.where(leaves, end, -1), tokens)
            logprobs = torch.where(by_chance, torch.where(leaves, leave, complement(leave)), logprobs)
        return tokens, logprobs

    def _advance(
        self, slots: Tensor, hidden: Tensor, tokens: Tensor, logprobs: Tensor, needs: _Needs
    ) -> tuple[Tensor, ...]:
        """Put latent ids where spans go on, and move each slot to the state that `Sequence` will be in."""
        row, moved = Integers(*self._integers[slots].T), slots != self.idle
        think, end_think, latent, end = self._vocabulary.anchors
        in_text, may_exit, steps = row.steps < 0, row.steps >= row.min_steps, row.steps
        assumed = row.logit_mask + THINKING * ~in_text + MAY_EXIT * may_exit
        logit_mask = torch.where(in_text & (tokens == think), row.mask_in_think, row.logit_mask)
        logit_mask = torch.where(in_text & (tokens == end_think), row.mask_outside, logit_mask)
        ids, vectors = tokens, hidden.new_zeros(len(hidden), 1)
        if self.link:
            vectors = self.link(hidden)
            if needs.cosine:
                assert self._directions is not None
                nearest = (vectors @ self._directions.T).argmax(-1)
                tokens = torch.where(~in_text & (row.exit_rule == _COSINE), nearest, tokens)
            at_limit = (row.max_steps > 0) & (row.steps >= row.max_steps)
            thinks = ~in_text & ~at_limit & ~(may_exit & (tokens == end)) & moved
            ids = torch.where(thinks, self._last_id + thinks.cumsum(0), torch.where(in_text, tokens, end))
            self._last_id += thinks.sum()
            steps = torch.where(thinks | (in_text & (tokens == latent) & moved), row.steps + 1, -1)
            logprobs = torch.where(in_text | vectors.isfinite().all(-1), logprobs, torch.nan)
            self.latents[slots] = vectors.nan_to_num(0, 0, 0)  # the next pass may start before the host has seen a NaN
        if needs.penalty:
            assert self._seen is not None
            last = self._vocabulary.size - 1
            self._seen[slots, ids.clamp(max=last)] |= ids <= last
        self._integers[:, :3].index_copy_(0, slots, torch.stack([row.position + 1, logit_mask, steps], dim=1))
        return ids, vectors.view(torch.uint8), logprobs[:, None], assumed, moved.int()


def _bucket(count: int) -> int:
    return max(_SMALLEST_BUCKET, 1 << (count - 1).bit_length())
