"""Sampling with every setting given per row, in fixed shapes and without a read from the device.

Random numbers are a hash of the seed and the position. So a token depends neither on its batch, nor on whether the
position was computed before and thrown away.
"""

import torch
from torch import Tensor

BLOCK = 512  # a token is drawn in two stages: a block of the vocabulary, then a token in it
_STRIDE = 1 << 16  # random numbers that one position may use


def uniform(seeds: Tensor, positions: Tensor, count: int) -> Tensor:
    """[rows, count] in (0, 1), by SplitMix64. The constants are its own, as signed integers."""
    counters = positions[:, None] * _STRIDE + torch.arange(count, device=seeds.device)
    bits = seeds[:, None] + counters * -0x61C8864680B583EB
    bits = (bits ^ _shift(bits, 30)) * -0x40A7B892E31B1A47
    bits = (bits ^ _shift(bits, 27)) * -0x6B2FB644ECCEEE15
    return (_shift(bits ^ _shift(bits, 31), 12).double() + 0.5) / (1 << 52)


def _shift(bits: Tensor, by: int) -> Tensor:
    return bits >> by & (1 << 64 - by) - 1  # torch's own shift keeps the sign


def penalise(logits: Tensor, seen: Tensor, penalty: Tensor) -> Tensor:
    return torch.where(seen, torch.where(logits > 0, logits / penalty[:, None], logits * penalty[:, None]), logits)


def truncate(logits: Tensor, top_k: Tensor, top_p: Tensor, ranks: int) -> Tensor:
    """Top-k, then top-p. A row whose `top_k` is 0 is left alone; the others' are at most `ranks`."""
    best, order = logits.topk(ranks)
    kept = torch.arange(ranks, device=logits.device) < top_k[:, None]
    probabilities = best.masked_fill(~kept, -torch.inf).softmax(-1)
    kept &= (probabilities.cumsum(-1) - probabilities < top_p[:, None]) | (top_p[:, None] == 1)
    dropped = (top_k > 0)[:, None].expand_as(logits).scatter(1, order, ~kept & (top_k > 0)[:, None])
    return logits.masked_fill(dropped, -torch.inf)


def draw(probabilities: Tensor, noise: Tensor) -> Tensor:
    """The Gumbel-max trick, twice, which needs noise for the blocks and for one block's tokens, not for all tokens."""
    blocks = probabilities.unflatten(1, (-1, BLOCK))
    for_blocks, for_tokens = (-noise.log()).split([blocks.size(1), BLOCK], dim=1)
    block = (blocks.sum(-1) / for_blocks).argmax(-1)
    within = blocks.gather(1, block[:, None, None].expand(-1, 1, BLOCK))[:, 0]
    return block * BLOCK + (within / for_tokens).argmax(-1)
