"""Attention over sequences laid end to end in one row, plugged in through transformers' attention interface.

Every other layer works position by position, so with this one function a batch needs no padding, and rows that
prefill, speak and think share a forward pass.
"""

import functools
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AttentionInterface

IMPLEMENTATION = "hybridlink"
_WORTH_PADDING = {"cpu": (16, 128), "gpu": (4, 1024)}  # at least so many sequences, and none longer than this
# Not cuDNN's, which builds a kernel for each new shape: ours change with every pass.
_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@dataclass(frozen=True)
class Kernel:
    """One layer's kind of attention."""

    scale: float
    window: int | None
    softcap: float | None
    dropout: float

    def visible(self, positions: Tensor, length: int) -> Tensor:
        """[..., length]: which keys a query at each of `positions` may see."""
        distance = positions[..., None] - torch.arange(length, device=positions.device)
        return (distance >= 0) & (distance < self.window) if self.window else distance >= 0

    def masked(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        """All tensors are [batch, heads, positions, width]; key and value may have fewer heads."""
        if self.softcap is None:
            return F.scaled_dot_product_attention(
                query, key, value, mask, self.dropout, scale=self.scale, enable_gqa=query.size(1) != key.size(1)
            )
        key, value = (part.repeat_interleave(query.size(1) // key.size(1), dim=1) for part in (key, value))
        scores = torch.tanh(query @ key.transpose(2, 3) * (self.scale / self.softcap)) * self.softcap
        scores = scores if mask is None else scores.masked_fill(~mask, -torch.inf)
        weights = scores.softmax(-1, dtype=torch.float32).to(value.dtype)
        return F.dropout(weights, self.dropout) @ value

    def causal(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """The queries are the last positions of the keys' sequence."""
        new, length = query.size(2), key.size(2)
        if new == length and self.softcap is None and length <= (self.window or length):
            return F.scaled_dot_product_attention(
                query, key, value, None, self.dropout, is_causal=True, scale=self.scale, enable_gqa=True
            )
        return self.masked(
            query, key, value, self.visible(torch.arange(length - new, length, device=key.device), length)
        )


class Plan(Protocol):
    """Knows which positions of the row belong together, and where their past is."""

    def attend(self, layer: int, kernel: Kernel, query: Tensor, key: Tensor, value: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class Packed:
    """Whole sequences, with no past."""

    lengths: list[int]
    device: torch.device

    def attend(self, layer: int, kernel: Kernel, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if self._batch is None:
            sequences = zip(*(part.split(self.lengths, dim=2) for part in (query, key, value)), strict=True)
            return torch.cat([kernel.causal(*sequence) for sequence in sequences], dim=2)
        rows, real = self._batch
        batch = (
            part[0].transpose(0, 1).index_select(0, rows).unflatten(0, (len(self.lengths), -1)).transpose(1, 2)
            for part in (query, key, value)
        )
        return kernel.causal(*batch).transpose(1, 2).flatten(0, 1).index_select(0, real).transpose(0, 1)[None]

    @functools.cached_property
    def _batch(self) -> tuple[Tensor, Tensor] | None:
        """Where padding costs less than a call for each sequence: the padded batch's positions, and its real ones.

        Rows are filled up with what follows them, which causal attention never looks at.
        """
        many, short = _WORTH_PADDING["cpu" if self.device.type == "cpu" else "gpu"]
        if len(self.lengths) < many or max(self.lengths) > short:
            return None
        lengths, offsets = torch.tensor(self.lengths), torch.arange(max(self.lengths))
        rows = ((lengths.cumsum(0) - lengths)[:, None] + offsets).clamp(max=sum(self.lengths) - 1)
        real = (offsets < lengths[:, None]).flatten().nonzero().squeeze(1)
        return rows.flatten().to(self.device), real.to(self.device)


@dataclass(frozen=True)
class Shared:
    """Whole sequences whose common beginnings are in the row only once."""

    whole: Packed
    source: Tensor  # for each position of the whole sequences, its place in the row
    kept: Tensor  # for each place in the row, its position there

    def attend(self, layer: int, kernel: Kernel, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        parts = (part.index_select(2, self.source) for part in (query, key, value))
        return self.whole.attend(layer, kernel, *parts).index_select(2, self.kept)


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    plan: Plan,
    scaling: float | None = None,
    dropout: float = 0.0,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    kernel = Kernel(scaling or query.size(-1) ** -0.5, sliding_window, softcap, dropout)
    with nullcontext() if query.is_cpu else sdpa_kernel(_BACKENDS):
        return plan.attend(id(module), kernel, query, key, value).transpose(1, 2), None


AttentionInterface.register(IMPLEMENTATION, _attention)
