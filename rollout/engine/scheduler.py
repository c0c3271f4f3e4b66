"""Which sequences hold working memory, and what each is fed next."""

from collections.abc import Iterable

from hybridlink.config.generation import EngineSettings
from rollout.engine.kv_cache import KVCache
from rollout.engine.sequence import Sequence

_HEADROOM = 32  # positions that every row must be able to grow by before another is let in
_WORTH_A_WAIT = 8  # shared positions for which a row lets another compute them first


class Scheduler:
    def __init__(self, memory: KVCache, settings: EngineSettings) -> None:
        self.memory, self.settings = memory, settings
        self.evictions = 0

    def plan(self, ready: list[Sequence], others: Iterable[Sequence]) -> list[tuple[Sequence, int]]:
        """Positions to feed in the next forward pass, single steps first.

        `ready` wants a pass, oldest first. `others` may hold memory but are elsewhere: with a tool, or between turns.
        Under pressure those give way first, then the youngest. An evicted row is recomputed from its episode.
        """
        held = self.memory.lengths
        running = [sequence for sequence in ready if sequence in held]
        idle = [sequence for sequence in others if sequence in held]
        while not self._fits([*running, *idle]):
            self._evict(idle.pop(0) if idle else running.pop())
        waiting = [sequence for sequence in ready if sequence not in held]
        for sequence in waiting[: max(0, self.settings.max_batch - len(running))]:
            headroom = _HEADROOM if running else 0
            # A row that is with its tool will be back soon; one whose turn is over may never be.
            while idle and (idle[0].end or not running) and not self._fits([*running, *idle, sequence], headroom):
                self._evict(idle.pop(0))
            present = [*running, *idle]
            if not self._fits([*present, sequence], headroom):
                break
            if self._admit(sequence, present, running):
                running.append(sequence)

        work = [(sequence, len(sequence.ids) - held[sequence]) for sequence in running[: self.settings.max_batch]]
        plan = [(sequence, 1) for sequence, pending in work if pending == 1]
        allowance = self.settings.prefill_chunk
        for sequence, pending in work:
            if pending > 1 and allowance:
                plan.append((sequence, min(pending, allowance)))
                allowance -= plan[-1][1]
        return plan

    def _fits(self, sequences: list[Sequence], headroom: int = 0) -> bool:
        longest = max((len(sequence.ids) for sequence in sequences), default=0)
        return len(sequences) * (longest + headroom) <= self.memory.budget

    def _evict(self, sequence: Sequence) -> None:
        self.memory.release(sequence)
        self.evictions += 1

    def _admit(self, sequence: Sequence, present: list[Sequence], running: list[Sequence]) -> bool:
        """Start from the longest prefix that another row holds, unless a longer one is about to be there."""
        if sequence.request.past:
            self.memory.open_after(sequence, sequence.request.past)
            return True
        own = sequence.ids[:-1]  # the last position is always fed, for its hidden state
        own = own[: own.index(-1)] if -1 in own else own  # equal ids say nothing about latent vectors
        common = {other: common_length(own, other.ids) for other in present}
        computed = {other: min(length, self.memory.lengths[other]) for other, length in common.items()}
        donor = max(computed, key=computed.__getitem__, default=None)
        shared = computed[donor] if donor else 0
        if any(common[other] >= shared + _WORTH_A_WAIT for other in running):
            return False
        self.memory.open(sequence, donor, shared)
        return True


def common_length(first: list[int], second: list[int]) -> int:
    length = min(len(first), len(second))
    if first[:length] == second[:length]:  # a group's prompt: the usual case, and compared at C's speed
        return length
    return next(index for index in range(length) if first[index] != second[index])
