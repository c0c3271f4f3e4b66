"""This runner batches models whose cache cannot be rolled back: those with recurrent layers, or with LongRoPE.

Attention layers use the paged KV cache as usual. Beside it, each sequence has a recurrent state, which a tool call or a
new turn goes on from. An evicted sequence loses both, and is computed again.
"""

import itertools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hybridlink.errors import InputError
from hybridlink.model.backbone import cache_obstacle, run_packed
from hybridlink.model.devices import upload
from hybridlink.model.hybrid import HybridModel
from hybridlink.model.long_rope import short_context
from hybridlink.model.recurrent import MixerBatches, State, cache_of, initial_state, is_recurrent
from rollout.engine.batch import ID, POSITION, Batch, StepPlan
from rollout.engine.kv_cache import PagedKVCache, PageTable, Work
from rollout.engine.kv_store import KVSlice
from rollout.engine.model_runner import PerSequenceRunner
from rollout.engine.sequence import Sequence

_CPU_STATE_BYTES = 2 << 30


class RecurrentStates:
    """The states of the sequences that decode stay in one batch, so that a step without newcomers copies nothing."""

    def __init__(self, backbone: Any) -> None:
        self._config, self._initial = backbone.config, initial_state(backbone)
        self.bytes_per_sequence = sum(tensor.nbytes for tensor in self._initial.values())
        self.clear()

    def clear(self) -> None:
        self._parked: dict[Sequence, State] = {}  # These sequences are in their prefill, or wait.
        self._rows: dict[Sequence, int] = {}
        self._batch = {key: tensor[:0] for key, tensor in self._initial.items()}
        self._size, self._cache = 0, None

    def decode_batch(self, sequences: list[Sequence]) -> tuple[list[Sequence], Any]:
        """Make these sequences the batch. Return them in the order of its rows, and its transformers cache."""
        wanted = set(sequences)
        if len(wanted) != self._size or wanted != self._rows.keys():
            for sequence in self._rows.keys() - wanted:
                row = self._rows.pop(sequence)
                self._parked[sequence] = {key: tensor[row : row + 1].clone() for key, tensor in self._batch.items()}
            kept = torch.tensor([*self._rows.values()], dtype=torch.long)
            joining = [sequence for sequence in sequences if sequence not in self._rows]
            self._batch = self._join([{key: tensor[kept] for key, tensor in self._batch.items()}], joining)
            self._rows = {sequence: row for row, sequence in enumerate([*self._rows, *joining])}
            self._size, self._cache = len(wanted), cache_of(self._config, self._batch)
        return [*self._rows], self._cache

    def prefill_batch(self, sequences: list[Sequence]) -> Any:
        """Return a transformers cache with a row for each of these sequences, none of which is in the decode batch."""
        batch = self._join([], sequences)
        for row, sequence in enumerate(sequences):
            self._parked[sequence] = {key: tensor[row : row + 1] for key, tensor in batch.items()}
        return cache_of(self._config, batch)

    def hand_over(self, sequence: Sequence, heir: Sequence) -> None:
        if sequence in self._parked:
            self._parked[heir] = self._parked.pop(sequence)
        elif sequence in self._rows:
            self._rows = {heir if other is sequence else other: row for other, row in self._rows.items()}

    def release(self, sequence: Sequence) -> None:
        self._parked.pop(sequence, None)
        self._rows.pop(sequence, None)

    def _join(self, first: list[State], sequences: list[Sequence]) -> State:
        states = first + [self._parked.pop(sequence, self._initial) for sequence in sequences]
        return {key: torch.cat([state[key] for state in states]) for key in self._initial}


class StatefulCache(PagedKVCache):
    def __init__(self, capacity: int, model: HybridModel) -> None:
        self._obstacle, self._short_context = cache_obstacle(model.config), short_context(model.config)
        self.states = RecurrentStates(model.backbone) if is_recurrent(model.config) else None
        # The pages take half of a GPU's free memory. The states take an eighth, and as much again while they regroup.
        room = torch.cuda.mem_get_info(model.device)[0] // 8 if model.device.type == "cuda" else _CPU_STATE_BYTES
        self.max_sequences = max(1, room // self.states.bytes_per_sequence) if self.states else capacity
        super().__init__(capacity, model.device)

    def clear(self) -> None:
        super().clear()
        self.long: set[Sequence] = set()  # Their keys were rotated with LongRoPE's long frequencies.
        if self.states:
            self.states.clear()

    def shares(self, sequence: Sequence) -> bool:
        return not (self.states or self._is_long(sequence))

    def can_rewind(self, sequence: Sequence) -> bool:
        return False

    def open(self, sequence: Sequence, headroom: int) -> bool:
        return len(self.lengths) < self.max_sequences and super().open(sequence, headroom)

    def grow(self, sequence: Sequence, guesses: int = 0) -> bool:
        if self._is_long(sequence) and sequence not in self.long:
            self.release(sequence)
            self.tables[sequence], self.lengths[sequence] = PageTable(), 0
            self.long.add(sequence)
        return super().grow(sequence, guesses)

    def kv_slice(self, sequence: Sequence, start: int) -> KVSlice:
        raise InputError(f"a slice of the KV cache cannot be handed on: {self._obstacle}")

    def hand_over(self, sequence: Sequence, heir: Sequence) -> None:
        super().hand_over(sequence, heir)
        self.long = {heir if other is sequence else other for other in self.long}
        if self.states:
            self.states.hand_over(sequence, heir)

    def release(self, sequence: Sequence) -> None:
        super().release(sequence)
        self.long.discard(sequence)
        if self.states:
            self.states.release(sequence)

    def _is_long(self, sequence: Sequence) -> bool:
        return self._short_context is not None and len(sequence.ids) > self._short_context


class StatefulRunner(PerSequenceRunner):
    """All sequences share one eager forward pass, which never runs ahead of the sampler."""

    cache: StatefulCache

    def describe(self) -> dict[str, str]:
        return {"decode_step": "eager", "decode_attention": "paged", "prefill_attention": "packed"}

    def sleep(self) -> None:
        self.cache.store.layers.clear()

    def _forward(self, plan: StepPlan) -> dict[Sequence, Tensor]:
        model, cache = self._model, self.cache
        plan.work, layer_arguments = self._arrange(plan.work)
        batch, (sequences, counts) = Batch(cache, plan, few=1), zip(*plan.work, strict=True)
        is_long = np.repeat([sequence in cache.long for sequence in sequences], counts)
        batch.inputs[POSITION, is_long] ^= -1  # A position's complement asks LongRoPE for its long frequencies.
        table, pages = upload(batch.inputs, model.device), upload(batch.pages, model.device)
        latents = torch.stack([vector for _, vector in batch.latents]) if batch.latents else None
        cache.flush_copies()
        embeddings, attention = model.embed(table[ID], latents), batch.attention(table, pages)
        hidden = run_packed(model.backbone, embeddings, table[POSITION], attention, **layer_arguments)
        return dict(zip(sequences, hidden.split(counts), strict=True))

    def _arrange(self, work: Work) -> tuple[Work, dict[str, MixerBatches]]:
        """Order the work by length, decode first. Sequences of one length go through a recurrent layer together."""
        work, states = sorted(work, key=lambda item: item[1]), self.cache.states
        if not states:
            return work, {}
        decoding, decode_cache = states.decode_batch([sequence for sequence, count in work if count == 1])
        work[: len(decoding)] = [(sequence, 1) for sequence in decoding]
        batches, caches, start = [], [], 0
        for count, items in itertools.groupby(work, key=lambda item: item[1]):
            sequences = [sequence for sequence, _ in items]
            batches.append([range(start + row * count, start + (row + 1) * count) for row in range(len(sequences))])
            caches.append(decode_cache if count == 1 else states.prefill_batch(sequences))
            start += count * len(sequences)
        return work, {"seq_idx": MixerBatches(batches, self._model.device, caches)}
