"""Sharing one update's sequences among ranks and forward passes."""

import heapq
from collections.abc import Sequence


def balance(lengths: Sequence[int], parts: int) -> list[list[int]]:
    """Indices in `parts` lists of about equal total length. Lists are empty only if there are too few items."""
    shares: list[list[int]] = [[] for _ in range(parts)]
    loads = [(0, part) for part in range(parts)]
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        load, part = loads[0]
        shares[part].append(index)
        heapq.heapreplace(loads, (load + lengths[index], part))
    return shares


def micro_batches(lengths: Sequence[int], ranks: int, max_tokens: int, min_passes: int = 1) -> list[list[list[int]]]:
    """[rank][pass] -> indices. Every rank gets as many passes, since sharded training runs them in lockstep.

    A pass exceeds `max_tokens` only if it holds a single sequence.
    """
    passes = max(min_passes, min(-(-sum(lengths) // (ranks * max_tokens)), -(-len(lengths) // ranks)))
    while True:
        shares = balance(lengths, ranks * passes)
        if all(len(share) <= 1 or sum(lengths[index] for index in share) <= max_tokens for share in shares):
            return [shares[rank::ranks] for rank in range(ranks)]
        passes += 1
