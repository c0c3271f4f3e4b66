"""This attention function runs sequences that are packed into one row, through transformers' attention interface.

Norms and MLPs work position by position, so with this one function a batch needs no padding, and rows that
prefill, decode text and take latent steps share a forward pass.
"""

import functools
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AttentionInterface

from hybridlink.model.flash import Varlen, flash_works

IMPLEMENTATION = "hybridlink"
# A padded batch pays off with at least this many sequences, none of which is longer than the second number.
_WORTH_PADDING = {"cpu": (16, 128), "gpu": (4, 1024)}
# cuDNN is left out because it builds a kernel for each new shape, and our shapes change with every pass.
_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_MASKED_QUERIES = 512  # A masked call takes this many queries, as its mask is [queries, keys].


@functools.cache
def _has_amx() -> bool:
    """Without AMX, a CPU's SDPA is slower in bf16 than in fp32."""
    return bool(torch.cpu.get_capabilities().get("amx_bf16"))


@dataclass(frozen=True)
class Kernel:
    """A kernel holds one layer's attention settings, and applies them to a padded batch."""

    scale: float
    window: int | None
    softcap: float | None
    dropout: float

    def causal(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """The queries are the last positions of the keys' sequence. Tensors are [batch, heads, positions, width]."""
        new, length = query.size(2), key.size(2)
        # On a GPU, `enable_gqa` with a mask or in fp32 would leave SDPA only its slow math kernel.
        if (group := query.size(1) // key.size(1)) > 1 and (self.softcap or not query.is_cpu):
            key, value = key.repeat_interleave(group, dim=1), value.repeat_interleave(group, dim=1)
        if new == length and self.softcap is None and length <= (self.window or length):
            return self._attend(query, key, value, None)
        outputs = []
        for index, part in enumerate(query.split(_MASKED_QUERIES, dim=2)):
            start = length - new + index * _MASKED_QUERIES
            seen = slice(max(0, start + 1 - self.window) if self.window else 0, start + part.size(2))
            keys = torch.arange(seen.start, seen.stop, device=key.device)
            distance = keys[start - seen.start :, None] - keys
            mask = (distance >= 0) & (distance < self.window) if self.window else distance >= 0
            outputs.append(self._attend(part, key[:, :, seen], value[:, :, seen], mask))
        return torch.cat(outputs, dim=2) if len(outputs) > 1 else outputs[0]

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        """Attention is causal where no mask is given."""
        if query.is_cpu and torch.is_autocast_enabled("cpu") and not _has_amx():
            with torch.autocast("cpu", enabled=False):
                return self._attend(query.float(), key.float(), value.float(), mask).to(value.dtype)
        if self.softcap is None or mask is None:
            grouped = query.size(1) != key.size(1)
            with nullcontext() if query.is_cpu else sdpa_kernel(_BACKENDS):
                return F.scaled_dot_product_attention(
                    query, key, value, mask, self.dropout, is_causal=mask is None, scale=self.scale, enable_gqa=grouped
                )
        scores = torch.tanh(query @ key.transpose(2, 3) * (self.scale / self.softcap)) * self.softcap
        weights = scores.masked_fill(~mask, -torch.inf).softmax(-1, dtype=torch.float32).to(value.dtype)
        return F.dropout(weights, self.dropout) @ value


class Plan(Protocol):
    """A plan knows the row's sequences and their cached keys. Its tensors are [1, heads, positions, width]."""

    def attend(self, layer: int, kernel: Kernel, query: Tensor, key: Tensor, value: Tensor) -> Tensor: ...


class Packed:
    """This plan runs whole sequences or, given `contexts`, the last `lengths` queries of sequences that long."""

    def __init__(self, lengths: list[int], device: torch.device, contexts: list[int] | None = None) -> None:
        self.lengths, self._contexts = lengths, contexts or lengths
        self._varlen = Varlen(lengths, self._contexts, device) if flash_works(device) else None
        self._batch = _padded(lengths, device) if self._contexts == lengths else None

    def attend(self, layer: int, kernel: Kernel, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if self._varlen and not (kernel.softcap or kernel.dropout) and self._varlen.takes(query, value):
            query, key, value = (part[0].transpose(0, 1) for part in (query, key, value))
            return self._varlen.attend(query, key, value, kernel.scale, kernel.window).transpose(0, 1)[None]
        if self._batch is None:
            parts = query.split(self.lengths, 2), key.split(self._contexts, 2), value.split(self._contexts, 2)
            return torch.cat([kernel.causal(*sequence) for sequence in zip(*parts, strict=True)], dim=2)
        rows, real = self._batch
        batch = (
            part[0].transpose(0, 1).index_select(0, rows).unflatten(0, (len(self.lengths), -1)).transpose(1, 2)
            for part in (query, key, value)
        )
        return kernel.causal(*batch).transpose(1, 2).flatten(0, 1).index_select(0, real).transpose(0, 1)[None]


def _padded(sizes: list[int], device: torch.device) -> tuple[Tensor, Tensor] | None:
    """Return a padded batch's places in the row and its real positions, or None if separate calls cost less.

    Rows are filled up with their last position, which causal attention never looks at there.
    """
    many, short = _WORTH_PADDING["cpu" if device.type == "cpu" else "gpu"]
    if len(sizes) < many or max(sizes) > short:
        return None
    lengths, offsets = torch.tensor(sizes)[:, None], torch.arange(max(sizes))
    rows = lengths.cumsum(0) - lengths + offsets.minimum(lengths - 1)
    real = (offsets < lengths).flatten().nonzero().squeeze(1)
    return rows.flatten().to(device, non_blocking=True), real.to(device, non_blocking=True)


@dataclass(frozen=True)
class Shared:
    """This plan runs whole sequences whose common prefixes are in the row only once."""

    whole: Packed
    source: Tensor  # [positions of the whole sequences] This gives each one's place in the row.
    kept: Tensor  # [places in the row] This gives each one's position in the whole sequences.

    def attend(self, layer: int, kernel: Kernel, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        parts = (part.index_select(2, self.source) for part in (query, key, value))
        return self.whole.attend(layer, kernel, *parts).index_select(2, self.kept)


def _attention(
    module: Any,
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
    return plan.attend(module.layer_idx, kernel, query, key, value).transpose(1, 2), None


AttentionInterface.register(IMPLEMENTATION, _attention)
