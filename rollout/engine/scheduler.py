"""The scheduler decides which sequences hold KV cache, and what each is fed next."""

import itertools

from hybridlink.errors import InputError
from rollout.engine.kv_cache import KVCache, Work, share_prefix
from rollout.engine.sequence import Mode, Sequence

_HEADROOM = 4  # This many positions for each running sequence must stay free when another is admitted.
_WORTH_A_WAIT = 8  # A sequence waits for another to compute their common prefix if that saves this many positions.


class Scheduler:
    def __init__(self, cache: KVCache, max_batch: int, prefill_chunk: int) -> None:
        self._cache, self._max_batch, self._prefill_chunk = cache, max_batch, prefill_chunk
        self.evictions = 0

    def plan(self, ready: list[Sequence]) -> Work:
        """Plan the next forward pass for the `ready` sequences, which come oldest first.

        Under pressure, sequences whose turn is over give way first, then those that are elsewhere (with a tool, or
        in another back end), then the youngest. An evicted one is computed again from its ids and latent vectors.
        """
        cache, held = self._cache, self._cache.lengths
        behind = [own for own in ready if len(own.ids) != held.get(own) and self._could_fit(own)]
        if not behind:  # A pass that runs ahead has already fed each sequence's newest input.
            return []
        running = [sequence for sequence in ready if sequence in held and not sequence.error][: self._max_batch]
        for sequence in [sequence for sequence in running if len(sequence.ids) > held[sequence]]:
            while sequence in held and not cache.grow(sequence):
                self._evict(self._idle(running) or running.pop())
        prefilling = [sequence for sequence in running if len(sequence.ids) - held[sequence] > 1]
        waiting = (sequence for sequence in ready if sequence not in held and not sequence.error)
        for sequence in [*itertools.islice(waiting, self._max_batch - len(running))]:
            if self._prefix_is_coming(sequence, prefilling):
                continue
            if not self._admit(sequence, running):
                break
            running.append(sequence)
            prefilling.append(sequence)

        work, allowance = [], self._prefill_chunk
        for sequence in running:
            count = len(sequence.ids) - held[sequence]
            if count > 1:
                count = min(count, allowance)
                allowance -= count
            if count:
                work.append((sequence, count))
        return work

    def _could_fit(self, sequence: Sequence) -> bool:
        """Fail a sequence that outgrows the cache. Ending it instead would let the cache's size change a result."""
        if len(sequence.ids) <= self._cache.capacity:
            return True
        sequence.fail(
            InputError(
                f"an episode needs {len(sequence.ids)} positions or more, and the KV cache holds "
                f"{self._cache.capacity}; raise engine.cache_tokens, or lower max_context or budget"
            )
        )
        return False

    def _prefix_is_coming(self, sequence: Sequence, prefilling: list[Sequence]) -> bool:
        if not (prefilling and self._cache.shares(sequence)):
            return False
        length = self._cache.reusable(sequence) + _WORTH_A_WAIT
        return length < len(sequence.ids) and any(
            self._cache.lengths[other] < length and share_prefix(sequence, other, length) for other in prefilling
        )

    def _admit(self, sequence: Sequence, running: list[Sequence]) -> bool:
        while not self._cache.open(sequence, _HEADROOM * len(running)):
            idle = self._idle(running)
            # A sequence that is with its tool will be back soon; one whose turn is over may never be.
            if idle is None or (running and idle.mode is not Mode.DONE):
                return False
            self._evict(idle)
        return True

    def _idle(self, running: list[Sequence]) -> Sequence | None:
        """Pick the sequence to evict first, among those that hold cache and take no part in this pass."""
        busy = set(running)
        idle = [sequence for sequence in self._cache.lengths if sequence not in busy]
        return next((sequence for sequence in idle if sequence.mode is Mode.DONE), idle[-1] if idle else None)

    def _evict(self, sequence: Sequence) -> None:
        self._cache.release(sequence)
        self.evictions += 1
