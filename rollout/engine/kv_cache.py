"""Working memory: the attention cache of every sequence in an engine."""

import copy
import itertools
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hybridlink.model.attention import Kernel
from hybridlink.model.hybrid import HybridModel, bytes_per_position

_CPU_BYTES = 2 << 30
_CALL_POSITIONS = 150  # on a CPU, one more call of attention takes as long as reading so many positions


@dataclass(frozen=True)
class KVSlice:
    """Keys and values cut out of a working memory. They keep the positions at which they were computed."""

    blocks: dict[tuple[int, str], Tensor]  # [heads, length, width], on the CPU: outside the cache's budget
    length: int
    end: int  # the position of what comes next

    @staticmethod
    def join(parts: Sequence["KVSlice"]) -> "KVSlice":
        """What follows comes after the longest part."""
        blocks = {key: torch.cat([part.blocks[key] for part in parts], dim=1) for key in parts[0].blocks}
        return KVSlice(blocks, sum(part.length for part in parts), max(part.end for part in parts))


class KVCache:
    """Keys and values in one block per layer, [rows, heads, capacity, width], with the rows in use at the front.

    A decode step attends over a slice of that block, so nothing is gathered or copied. The price is that every row is
    as long as the longest: rows x longest is what has to fit in the budget.
    """

    def __init__(self, model: HybridModel, budget: int | None) -> None:
        free = torch.cuda.mem_get_info(model.device)[0] // 2 if model.device.type == "cuda" else _CPU_BYTES
        self.budget = budget or free // bytes_per_position(model.config, model.head.weight.dtype)
        self.model = model
        self.lengths: dict[Hashable, int] = {}  # positions held for each owner
        self._owners: list[Hashable] = []  # by row
        self._shifts: dict[Hashable, int] = {}  # from a place in the row to its position, after an excerpt
        self._blocks: dict[tuple[int, str], Tensor] = {}
        self._shape = (0, 0)  # rows, capacity

    @property
    def positions_allocated(self) -> int:
        return self._shape[0] * self._shape[1]

    def open(self, owner: Hashable, donor: Hashable | None = None, shared: int = 0) -> None:
        """Give `owner` a row that starts as a copy of the first `shared` positions of `donor`'s."""
        self._reserve(len(self._owners) + 1, max([1, *self.lengths.values()]))
        self._owners.append(owner)
        self.lengths[owner] = shared
        if shared:
            self._copy(self._owners.index(donor), len(self._owners) - 1, shared)

    def open_after(self, owner: Hashable, past: KVSlice) -> None:
        """Give `owner` a row that starts with `past`."""
        self._reserve(len(self._owners) + 1, max([1, past.length, *self.lengths.values()]))
        self._owners.append(owner)
        self.lengths[owner], self._shifts[owner] = past.length, past.end - past.length
        for key, part in past.blocks.items():
            part = part.to(self.model.device)
            self.block(*key, like=part[None])[len(self._owners) - 1, :, : past.length] = part

    def kv_slice(self, owner: Hashable, start: int) -> KVSlice:
        """A copy of `owner`'s row from `start` on."""
        row, length = self._owners.index(owner), self.lengths[owner]
        blocks = {key: block[row, :, start:length].to("cpu", copy=True) for key, block in self._blocks.items()}
        return KVSlice(blocks, length - start, length + self._shifts.get(owner, 0))

    def hand_over(self, owner: Hashable, heir: Hashable) -> None:
        self._owners[self._owners.index(owner)] = heir
        self.lengths[heir] = self.lengths.pop(owner)

    def release(self, owner: Hashable) -> None:
        row = self._owners.index(owner)
        last = self._owners.pop()
        if last is not owner:
            self._owners[row] = last
            self._copy(len(self._owners), row, self.lengths[last])
        del self.lengths[owner]
        self._shifts.pop(owner, None)

    def clear(self) -> None:
        self.lengths, self._owners, self._shifts, self._blocks, self._shape = {}, [], {}, {}, (0, 0)

    def extend(self, work: Sequence[tuple[Hashable, int]], embeddings: Tensor) -> Tensor:
        """Feed each owner its count of `embeddings`, single steps first. Returns each one's last hidden state."""
        row_of = {owner: row for row, owner in enumerate(self._owners)}
        pieces = [_Piece(row_of[owner], self.lengths[owner], count) for owner, count in work]
        for owner, count in work:
            self.lengths[owner] += count
        self._reserve(len(self._owners), max(self.lengths.values()))
        step = _Step(self, pieces, embeddings.device)
        last = [end - 1 for end in itertools.accumulate(count for _, count in work)]
        positions = step.positions
        if self._shifts:
            shifts = [self._shifts.get(owner, 0) for owner, count in work for _ in range(count)]
            positions = positions + positions.new_tensor(shifts)
        return self.model.run(embeddings, positions, step)[last]

    def block(self, layer: int, kind: str, like: Tensor) -> Tensor:
        if (layer, kind) not in self._blocks:
            self._blocks[layer, kind] = _zeros((self._shape[0], like.size(1), self._shape[1], like.size(3)), like)
        return self._blocks[layer, kind]

    def _copy(self, source: int, target: int, length: int) -> None:
        for block in self._blocks.values():
            block[target, :, :length] = block[source, :, :length]

    def _reserve(self, rows: int, length: int) -> None:
        old_rows, old_capacity = self._shape
        if rows <= old_rows and length <= old_capacity:
            return
        capacity = min(old_capacity if length <= old_capacity else length * 3 // 2 + 16, self.budget // rows)
        assert capacity >= length, "the engine makes room before it adds to the memory"
        rows = min(old_rows if rows <= old_rows else rows * 2, self.budget // capacity)
        self._shape = (rows, capacity)
        kept = (slice(min(len(self._owners), old_rows)), slice(None), slice(min(length, old_capacity)))
        for key in list(self._blocks):  # one at a time, so that the peak is one block above the budget
            old = self._blocks.pop(key)
            self.block(*key, like=old)[kept] = old[kept]


def _zeros(shape: tuple[int, ...], like: Tensor) -> Tensor:
    """Unlike torch, numpy leaves it to the system to fill a page when it is first used, and asks for large pages."""
    if not like.is_cpu:
        return like.new_zeros(shape)
    return torch.from_numpy(np.zeros(math.prod(shape) * like.itemsize, np.uint8)).view(like.dtype).view(shape)


@dataclass(frozen=True)
class _Piece:
    row: int
    start: int
    count: int


class _Step:
    """The attention plan of one forward pass: single steps attend first, then longer pieces one by one."""

    def __init__(self, memory: KVCache, pieces: list[_Piece], device: torch.device) -> None:
        self.memory = memory
        self.rows = torch.tensor([piece.row for piece in pieces for _ in range(piece.count)], device=device)
        self.positions = torch.tensor([p.start + index for p in pieces for index in range(p.count)], device=device)
        self.singles = singles = list(itertools.takewhile(lambda piece: piece.count == 1, pieces))
        self.chunks = pieces[len(singles) :]
        self.height = max((piece.row + 1 for piece in singles), default=0)
        self.width = max((piece.start + 1 for piece in singles), default=0)
        self._in_order = [piece.row for piece in singles] == list(range(self.height))
        self._level = all(piece.start + 1 == self.width for piece in singles)
        needed = sum(piece.start + _CALL_POSITIONS for piece in singles)
        self._apart = device.type == "cpu" and needed < self.height * self.width
        self._masks: dict[int | None, Tensor] = {}

    def attend(self, layer: int, kernel: Kernel, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        keys, values = self.memory.block(layer, "keys", key), self.memory.block(layer, "values", value)
        keys[self.rows, :, self.positions] = key[0].transpose(0, 1)
        values[self.rows, :, self.positions] = value[0].transpose(0, 1)
        outputs = [self._attend_singles(kernel, query, keys, values)] if self.singles else []
        offset = len(self.singles)
        for piece in self.chunks:
            past = (slice(piece.row, piece.row + 1), slice(None), slice(piece.start + piece.count))
            outputs.append(kernel.causal(query[:, :, offset : offset + piece.count], keys[past], values[past]))
            offset += piece.count
        return torch.cat(outputs, dim=2) if len(outputs) > 1 else outputs[0]

    def _attend_singles(self, kernel: Kernel, query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        # Heads that share a key head pose as its query positions, which spares repeating the keys.
        queries = query[0, :, : len(self.singles)].transpose(0, 1).unflatten(1, (keys.size(1), -1))
        output = (self._one_by_one if self._apart else self._as_a_batch)(kernel, queries, keys, values)
        return output.flatten(1, 2).transpose(0, 1)[None]

    def _one_by_one(self, kernel: Kernel, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        outputs = []
        for piece, query in zip(self.singles, queries.split(1), strict=True):
            end = piece.start + 1
            past = (slice(piece.row, piece.row + 1), slice(None), slice(max(0, end - (kernel.window or end)), end))
            outputs.append(kernel.masked(query, keys[past], values[past], None))
        return torch.cat(outputs)

    def _as_a_batch(self, kernel: Kernel, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        past = (slice(self.height), slice(None), slice(self.width))
        if self._in_order:
            return kernel.masked(queries, keys[past], values[past], self._mask(kernel))
        rows = self.rows[: len(self.singles)]  # the others sit this step out, with a zero query
        queries = queries.new_zeros(self.height, *queries.shape[1:]).index_put_((rows,), queries)
        return kernel.masked(queries, keys[past], values[past], self._mask(kernel))[rows]

    def _mask(self, kernel: Kernel) -> Tensor | None:
        if self._level and self.width <= (kernel.window or self.width):
            return None
        if kernel.window not in self._masks:
            places = (self.rows[: len(self.singles)],), self.positions[: len(self.singles)]
            positions = self.positions.new_zeros(self.height).index_put(*places)
            self._masks[kernel.window] = kernel.visible(positions, self.width)[:, None, None]
        return self._masks[kernel.window]


class PerSequenceCache(KVCache):
    """For architectures outside transformers' attention interface: a stock cache and a forward pass for each row."""

    def __init__(self, model: HybridModel, budget: int | None) -> None:
        super().__init__(model, budget)
        self._caches: dict[Hashable, Any] = {}

    def open(self, owner: Hashable, donor: Hashable | None = None, shared: int = 0) -> None:
        cache = self._caches.get(donor) if shared else None
        if cache is None or any(cache.is_sliding):  # a sliding cache has forgotten its start
            self._caches[owner], self.lengths[owner] = None, 0
            return
        self._caches[owner], self.lengths[owner] = copy.deepcopy(cache), shared
        if surplus := self.lengths[donor] - shared:
            self._caches[owner].crop(-surplus)

    def hand_over(self, owner: Hashable, heir: Hashable) -> None:
        self._caches[heir], self.lengths[heir] = self._caches.pop(owner), self.lengths.pop(owner)

    def release(self, owner: Hashable) -> None:
        del self._caches[owner], self.lengths[owner]

    def clear(self) -> None:
        self._caches, self.lengths = {}, {}

    def extend(self, work: Sequence[tuple[Hashable, int]], embeddings: Tensor) -> Tensor:
        states = []
        for (owner, count), piece in zip(work, embeddings.split([count for _, count in work]), strict=True):
            output = self.model.backbone.base_model(
                inputs_embeds=piece[None], past_key_values=self._caches[owner], use_cache=True
            )
            self._caches[owner] = output.past_key_values
            self.lengths[owner] += count
            states.append(output.last_hidden_state[0, -1])
        return torch.stack(states)
