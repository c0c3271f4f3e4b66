"""These classes describe one forward pass on the host."""

import functools
from array import array
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from rollout.engine.kv_cache import PagedKVCache, Work
from rollout.engine.paged_attention import Gathered, MixedAttention, PageIndex
from rollout.engine.pages import PAGE_SIZE
from rollout.engine.sampler import Row
from rollout.engine.sequence import Sequence

# These are the rows of `Batch.inputs`. START and LENGTH make a `PageIndex`, and LAST lists the sampled positions.
ID, POSITION, SLOT, START, LENGTH, LAST = range(6)
PADDING = (0, 0, 0, 0, 1, 0)  # A padding position sees only itself, on page 0.


@dataclass
class StepPlan:
    """A plan says what one forward pass feeds, and which next inputs it decides.

    Two kinds of input enter the KV cache only once they prove right. A guess is a draft after a sequence's own ids.
    A carried input is one that the previous pass has decided on the device, and that the host has not yet read.
    """

    work: Work
    guesses: dict[Sequence, list[int]] = field(default_factory=dict)
    vectors: dict[Sequence, Tensor] = field(default_factory=dict)  # [guesses, hidden]: a draft of merged steps
    rows: list[Row] = field(default_factory=list)
    carried: list[int] = field(default_factory=list)  # The first rows' inputs come from these of the previous pass.

    @property
    def positions(self) -> int:
        return len(self.carried) + sum(count for _, count in self.work) + sum(map(len, self.guesses.values()))

    @functools.cached_property
    def is_plain(self) -> bool:
        return all(row.state.is_plain for row in self.rows)


class Batch:
    """A batch holds a plan's inputs. Decode queries come first: the carried, then feeds of up to `few` positions."""

    def __init__(self, cache: PagedKVCache, plan: StepPlan, few: int, padded_to: int = 0) -> None:
        feeds = [(sequence, count + len(plan.guesses.get(sequence, ()))) for sequence, count in plan.work]
        self._cache, self._long = cache, [feed for feed in feeds if feed[1] > few]
        self.latents: list[tuple[int, Tensor]] = []  # Each vector goes to this place in the batch.
        columns: list[int] = []
        pages, shifts, place = array("i", [0]), {}, len(plan.carried)
        for row in plan.rows[:place]:  # The id is a placeholder: -1 for a vector, and 0 for a token.
            table, position = cache.tables[row.sequence].numbers, row.position - 1
            slot = table[position // PAGE_SIZE] * PAGE_SIZE + position % PAGE_SIZE
            columns += (-row.state.in_span, position + row.sequence.position_shift, slot, len(pages), row.position, 0)
            pages += table
        for sequence, count in [feed for feed in feeds if feed[1] <= few] + self._long:
            table, start, first = cache.tables[sequence].numbers, len(pages), cache.lengths[sequence]
            pages += table
            shifts[sequence] = place - first
            ids = sequence.ids[first : first + count] + plan.guesses.get(sequence, [])
            for position, token in enumerate(ids, first):
                slot = table[position // PAGE_SIZE] * PAGE_SIZE + position % PAGE_SIZE
                columns += (token, position + sequence.position_shift, slot, start, position + 1, 0)
                if token < 0 and position < len(sequence.ids):
                    self.latents.append((place, sequence.latents[position]))
                place += 1
            if (vectors := plan.vectors.get(sequence)) is not None:
                self.latents += enumerate(vectors, place - len(vectors))
        columns += PADDING * (padded_to - place)
        self.inputs = np.array(columns, np.int64).reshape(-1, len(PADDING)).T.copy()
        sampled = [shifts[row.sequence] + row.position - 1 for row in plan.rows[len(plan.carried) :]]
        self.inputs[LAST, : len(plan.rows)] = [*range(len(plan.carried)), *sampled]
        self.pages = np.frombuffer(pages, np.int32)
        self.positions, self.decode_queries = place, place - sum(count for _, count in self._long)

    def attention(self, table: Tensor, pages: Tensor) -> MixedAttention:
        """Plan an eager pass's attention, given the device's copies of `inputs` and `pages`."""
        cache, queries = self._cache, self.decode_queries
        lengths = [cache.lengths[sequence] + count for sequence, count in self._long]
        tables = [cache.tables[sequence].numbers.tolist() for sequence, _ in self._long]
        prefill = Gathered([count for _, count in self._long], lengths, tables, table.device) if tables else None
        index = PageIndex(pages, table[START, :queries], table[LENGTH, :queries])
        return MixedAttention(cache.store, table[SLOT, : self.positions], index, prefill)
