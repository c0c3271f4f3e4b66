"""This module shares one update's sequences among ranks and forward passes."""

import heapq
from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar

T = TypeVar("T")


class MicroBatch(NamedTuple, Generic[T]):
    """A micro-batch is one rank's part of one forward pass."""

    items: list[T]
    weight: float  # This is 0 if the rank has no work, and runs the items only to stay in step with the others.


def fill(items: Sequence[T], lengths: Sequence[int], passes: Sequence[list[int]]) -> list[MicroBatch[T]]:
    """Turn one rank's indices into micro-batches. A pass without work gets the shortest item."""
    shortest = items[lengths.index(min(lengths))]
    return [MicroBatch([items[index] for index in part] or [shortest], float(bool(part))) for part in passes]


def balance(lengths: Sequence[int], parts: int) -> list[list[int]]:
    """Return indices in `parts` lists of about equal total length. A list is empty only if the items run out."""
    shares: list[list[int]] = [[] for _ in range(parts)]
    loads = [(0, part) for part in range(parts)]
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        load, part = loads[0]
        shares[part].append(index)
        heapq.heapreplace(loads, (load + lengths[index], part))
    return shares


def micro_batches(lengths: Sequence[int], ranks: int, max_tokens: int, min_passes: int = 1) -> list[list[list[int]]]:
    """Return indices by [rank][pass]. Every rank gets as many passes, since sharded training runs them in lockstep.

    A pass exceeds `max_tokens` only if it holds a single sequence.
    """
    passes = max(min_passes, min(-(-sum(lengths) // (ranks * max_tokens)), -(-len(lengths) // ranks)))
    while True:
        shares = balance(lengths, ranks * passes)
        if all(len(share) <= 1 or sum(lengths[index] for index in share) <= max_tokens for share in shares):
            return [shares[rank::ranks] for rank in range(ranks)]
        passes += 1
