"""This module applies LongRoPE to each sequence of a packed row by itself.

Such a model rotates all positions of a sequence with other frequencies once the sequence outgrows the original context.
Transformers decides that from the largest position of the whole batch. Here each position says it for itself: position
`p` of a long sequence is passed as `~p`, which is negative.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F


def short_context(config: Any) -> int | None:
    """Return the longest sequence that takes the short frequencies, or None for a model without LongRoPE."""
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    return rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else None


def accept_long_positions(backbone: nn.Module, limit: int) -> None:
    for module in backbone.modules():
        if getattr(module, "rope_type", None) == "longrope":
            module.forward = functools.partial(_rotations, module.forward, limit)


def _rotations(stock: Callable[..., Any], limit: int, hidden: Tensor, position_ids: Tensor) -> tuple[Tensor, ...]:
    """Return the cosines and sines [batch, positions, width] for `position_ids` [batch, positions]."""
    short = stock(hidden, position_ids.clamp(min=0))
    long = stock(hidden, F.pad(~position_ids, (0, 1), value=limit))  # The added position selects the long frequencies.
    is_long = position_ids[..., None] < 0
    return tuple(torch.where(is_long, ours[:, :-1], other) for ours, other in zip(long, short, strict=True))


def causal_passes(lengths: list[int], limit: int) -> tuple[list[int], Tensor, Tensor, Tensor]:
    """Plan a packed pass that gives each position the state it had in generation, when it was the sequence's last.

    A long sequence therefore runs twice: its first `limit` positions as a short sequence, and then all of it. The
    result is the pass's lengths, its positions, the input that each of them takes, and where each input's state is.
    """
    sizes: list[int] = []
    positions, inputs, outputs, start = [], [], [], 0
    for length in lengths:
        short, whole = torch.arange(min(length, limit)), torch.arange(length if length > limit else 0)
        outputs += [sum(sizes) + short, sum(sizes) + len(short) + whole[limit:]]
        positions += [short, ~whole]
        inputs += [start + short, start + whole]
        sizes += [len(short), len(whole)] if len(whole) else [len(short)]
        start += length
    return sizes, torch.cat(positions), torch.cat(inputs), torch.cat(outputs)
