"""One paged KV cache serves all sequences of an engine, and shares their prefixes through latent positions too."""

import copy
from array import array
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch

from hybridlink.model.backbone import bytes_per_position
from hybridlink.model.hybrid import HybridModel
from rollout.engine.kv_store import KVSlice, KVStore
from rollout.engine.pages import PAGE_SIZE, Page, PagePool, Prefix, common_length, pages_for, same_latent
from rollout.engine.sequence import Sequence

_CPU_BYTES = 2 << 30
# A CPU's pool takes memory only as it is touched, so it reuses old pages once this many have no user.
_CPU_CACHED_PAGES = 512

Work = list[tuple[Sequence, int]]  # Each sequence feeds this many of its ids in one forward pass.


class KVCache(Protocol):
    capacity: int
    lengths: dict[Sequence, int]  # These are the computed positions of the sequences in it, in order of admission.

    def shares(self, sequence: Sequence) -> bool:
        """Tell whether the sequence can share a prefix with others."""

    def can_rewind(self, sequence: Sequence) -> bool:
        """Tell whether the sequence may feed guesses, whose keys and values are dropped unless they are committed."""

    def reusable(self, sequence: Sequence) -> int:
        """Count the positions that `open` would find computed. The last never counts, as its hidden state is needed."""

    def open(self, sequence: Sequence, headroom: int) -> bool:
        """Make room for all the sequence's ids, if `headroom` positions stay free."""

    def grow(self, sequence: Sequence, guesses: int = 0) -> bool:
        """Make room for the ids that the sequence has gained, and for this many guesses after them."""

    def commit(self, work: Work) -> None:
        """Record that these positions have been computed."""

    def hand_over(self, sequence: Sequence, heir: Sequence) -> None:
        """Give the cache of `sequence` to `heir`, which starts with all its ids."""

    def release(self, sequence: Sequence) -> None: ...

    def clear(self) -> None:
        """Forget all that was computed."""


def default_capacity(model: HybridModel, max_batch: int) -> int:
    free, device = _CPU_BYTES, model.device
    if device.type == "cuda":
        unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)  # torch's allocator holds it.
        free = (torch.cuda.mem_get_info(device)[0] + unused) // 2
    return min(free // bytes_per_position(model.config, model.head.weight.dtype), 2 * max_batch * model.max_context)


@dataclass
class PageTable:
    """A page table lists one sequence's pages."""

    pages: list[Page] = field(default_factory=list)
    numbers: "array[int]" = field(default_factory=lambda: array("i"))

    def extend(self, pages: list[Page]) -> None:
        self.pages += pages
        self.numbers.extend(page.number for page in pages)

    def slots(self, start: int, end: int) -> list[int]:
        return [self.numbers[place // PAGE_SIZE] * PAGE_SIZE + place % PAGE_SIZE for place in range(start, end)]


class PagedKVCache:
    def __init__(self, capacity: int, device: torch.device) -> None:
        self.capacity, self._on_cpu = capacity, device.type == "cpu"
        self.store = KVStore(pages_for(capacity) + 1, device)
        self.clear()

    def clear(self) -> None:
        count = pages_for(self.capacity)
        self.pool = PagePool(count, _CPU_CACHED_PAGES if self._on_cpu else count)
        self.lengths: dict[Sequence, int] = {}
        self.tables: dict[Sequence, PageTable] = {}
        self._copies: dict[int, int] = {}  # Each of these pages still has to be copied from its source page.

    def shares(self, sequence: Sequence) -> bool:
        return not sequence.request.past  # The ids of a sequence with a KV slice do not say what its pages hold.

    def can_rewind(self, sequence: Sequence) -> bool:
        return True

    def reusable(self, sequence: Sequence) -> int:
        return self._match(sequence).length

    def open(self, sequence: Sequence, headroom: int) -> bool:
        prefix = self._match(sequence)
        in_use = sum(page.users > 0 for page in prefix.pages)
        if pages_for(len(sequence.ids)) - in_use + pages_for(headroom) > self.pool.available:
            return False
        self.pool.share(prefix.pages)
        table = self.tables[sequence] = PageTable()
        table.extend(prefix.pages)
        self.lengths[sequence] = len(prefix.pages) * PAGE_SIZE
        self.grow(sequence)
        if past := sequence.request.past:
            self.flush_copies()
            self.store.paste(table.slots(0, past.length), past)
            self.lengths[sequence] = past.length
        elif prefix.partial:
            source = prefix.partial.number
            self._copies[table.numbers[len(prefix.pages)]] = self._copies.get(source, source)
            self.commit([(sequence, prefix.length % PAGE_SIZE)])
        return True

    def grow(self, sequence: Sequence, guesses: int = 0) -> bool:
        table, length = self.tables[sequence], len(sequence.ids) + guesses
        if length > self.capacity:
            return False
        if length <= len(table.pages) * PAGE_SIZE:
            return True
        if (missing := pages_for(length) - len(table.pages)) > self.pool.available:
            return False
        table.extend([self.pool.take() for _ in range(missing)])
        return True

    def flush_copies(self) -> None:
        """Copy the partly shared pages. Call this before anything is written to the store."""
        if self._copies:
            self.store.copy_pages(list(self._copies.values()), list(self._copies))
            self._copies.clear()

    def commit(self, work: Work) -> None:
        for sequence, count in work:
            start = self.lengths[sequence]
            self.lengths[sequence] = start + count
            if not self.shares(sequence):
                continue
            pages = self.tables[sequence].pages
            for position in range(start, start + count):
                index, offset = position // PAGE_SIZE, position % PAGE_SIZE
                page, token = pages[index], sequence.ids[position]
                page.ids.append(token)
                if token < 0:
                    page.latents[offset] = sequence.latents[position]
                if not offset:
                    self.pool.publish(page, pages[index - 1] if index else None)

    def kv_slice(self, sequence: Sequence, start: int) -> KVSlice:
        """Copy the keys and values that `sequence` holds from `start` on."""
        length = self.lengths[sequence]
        return self.store.cut(self.tables[sequence].slots(start, length), length + sequence.position_shift)

    def hand_over(self, sequence: Sequence, heir: Sequence) -> None:
        self.tables[heir], self.lengths[heir] = self.tables.pop(sequence), self.lengths.pop(sequence)

    def release(self, sequence: Sequence) -> None:
        # In a prefill a NaN also reaches the positions before it, which other sequences may have in common.
        self.pool.release(self.tables.pop(sequence).pages, reusable=not sequence.error)
        del self.lengths[sequence]

    def _match(self, sequence: Sequence) -> Prefix:
        return self.pool.match(sequence.ids, sequence.latents, len(sequence.ids) - 1 if self.shares(sequence) else 0)


class PerSequenceCache:
    """An architecture outside transformers' attention interface gets a transformers cache for each sequence."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.clear()

    def clear(self) -> None:
        self.lengths: dict[Sequence, int] = {}
        self.caches: dict[Sequence, Any] = {}
        self._reserved: dict[Sequence, int] = {}

    def shares(self, sequence: Sequence) -> bool:
        return not sequence.request.past

    def can_rewind(self, sequence: Sequence) -> bool:
        return _can_crop(self.caches[sequence])

    def past(self, sequence: Sequence) -> Any:
        """Return the sequence's transformers cache, cropped to its committed positions."""
        cache = self.caches[sequence]
        if _can_crop(cache) and (surplus := cache.get_seq_length() - self.lengths[sequence]):
            cache.crop(-surplus)
        return cache

    def reusable(self, sequence: Sequence) -> int:
        return self._donor(sequence)[1]

    def open(self, sequence: Sequence, headroom: int) -> bool:
        if sum(self._reserved.values()) + len(sequence.ids) + headroom > self.capacity:
            return False
        donor, shared = self._donor(sequence)
        cache = copy.deepcopy(self.caches[donor]) if donor else None
        self.caches[sequence], self.lengths[sequence], self._reserved[sequence] = cache, shared, len(sequence.ids)
        return True

    def grow(self, sequence: Sequence, guesses: int = 0) -> bool:
        length = len(sequence.ids) + guesses
        if sum(self._reserved.values()) - self._reserved[sequence] + length > self.capacity:
            return False
        self._reserved[sequence] = length
        return True

    def commit(self, work: Work) -> None:
        for sequence, count in work:
            self.lengths[sequence] += count

    def hand_over(self, sequence: Sequence, heir: Sequence) -> None:
        for mapping in (self.lengths, self.caches, self._reserved):
            mapping[heir] = mapping.pop(sequence)

    def release(self, sequence: Sequence) -> None:
        del self.lengths[sequence], self.caches[sequence], self._reserved[sequence]

    def _donor(self, sequence: Sequence) -> tuple[Sequence | None, int]:
        best: tuple[Sequence | None, int] = None, 0
        for other, cache in self.caches.items():
            if not _can_crop(cache):
                continue
            length = min(common_length(sequence.ids[:-1], other.ids), self.lengths[other])
            if length > best[1] and share_prefix(sequence, other, length):
                best = other, length
        return best


def _can_crop(cache: Any) -> bool:
    """A sliding window has forgotten its start, so it cannot go back."""
    return cache is not None and cache.is_croppable and not any(cache.is_sliding)


def share_prefix(first: Sequence, second: Sequence, length: int) -> bool:
    """Tell whether two sequences' first `length` inputs are the same, latent vectors included."""
    if first.request.past or second.request.past or first.ids[:length] != second.ids[:length]:
        return False
    return all(same_latent(own, second.latents[place]) for place, own in first.latents.items() if place < length)
