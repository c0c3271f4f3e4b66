"""One forward pass, described on the host."""

from array import array

import numpy as np
import torch

from rollout.engine.kv_cache import PagedKVCache, Work
from rollout.engine.paged_attention import Gathered
from rollout.engine.pages import PAGE_SIZE
from rollout.engine.sequence import Sequence

# The rows of `Batch.inputs`. START and LENGTH are those of a `PageIndex`. LAST lists the positions that are sampled.
ID, POSITION, SLOT, START, LENGTH, LAST = range(6)
PADDING = (0, 0, 0, 0, 1, 0)  # a position that sees only itself, on page 0


class Batch:
    """Sequences that feed up to `few` positions come first, and each such position is a decode query."""

    def __init__(self, cache: PagedKVCache, work: Work, sampled: list[Sequence], few: int) -> None:
        self._cache, self._long = cache, [item for item in work if item[1] > few]
        self.latents: list[tuple[int, Sequence, int]] = []  # the place in the batch, and in the sequence
        columns: list[int] = []
        pages, last, place = array("i", [0]), {}, 0
        for sequence, count in [item for item in work if item[1] <= few] + self._long:
            table, start, first = cache.tables[sequence].numbers, len(pages), cache.lengths[sequence]
            pages += table
            for position in range(first, first + count):
                token, slot = sequence.ids[position], table[position // PAGE_SIZE] * PAGE_SIZE + position % PAGE_SIZE
                columns += (token, position + sequence.position_shift, slot, start, position + 1, 0)
                if token < 0:
                    self.latents.append((place, sequence, position))
                place += 1
            last[sequence] = place - 1
        inputs = np.array(columns, np.int64).reshape(-1, len(PADDING)).T.copy()
        inputs[LAST, : len(sampled)] = [last[sequence] for sequence in sampled]
        self.inputs, self.pages = torch.from_numpy(inputs), torch.frombuffer(pages, dtype=torch.int32)
        self.decode_queries = place - sum(count for _, count in self._long)

    def prefill(self, device: torch.device) -> Gathered | None:
        if not self._long:
            return None
        lengths = [self._cache.lengths[sequence] + count for sequence, count in self._long]
        tables = [self._cache.tables[sequence].numbers.tolist() for sequence, _ in self._long]
        return Gathered([count for _, count in self._long], lengths, tables, device)
