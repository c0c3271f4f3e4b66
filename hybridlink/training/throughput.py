"""This module measures training's tokens a second, model FLOPS utilisation (MFU) and peak memory."""

import resource
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from hybridlink.model.backbone import attention_shapes
from hybridlink.model.quantised import named_weights


@dataclass(frozen=True)
class Card:
    """A card has the figures of its maker's data sheet."""

    name: str
    flops: float  # This is the peak a second, in dense bf16.
    memory_gib: float  # This is the size that CUDA reports.
    bandwidth: float  # This is in bytes a second.


CARDS = {
    card.name: card
    for card in (
        Card("a10", 125e12, 22.0, 0.6e12),
        Card("a40", 150e12, 44.4, 0.696e12),
        Card("a100-40gb", 312e12, 39.4, 1.555e12),
        Card("a100", 312e12, 79.2, 2.039e12),
        Card("h100-pcie", 756e12, 79.1, 2.0e12),
        Card("h100-nvl", 835e12, 93.1, 3.9e12),
        Card("h100", 989e12, 79.1, 3.35e12),
        Card("h200-nvl", 835e12, 139.8, 4.8e12),
        Card("h200", 989e12, 139.8, 4.8e12),
        Card("b200", 2250e12, 178.3, 8e12),
        Card("l4", 121e12, 22.0, 0.3e12),
        Card("l40s", 362e12, 44.4, 0.864e12),
        Card("rtx-3090", 71e12, 23.6, 0.936e12),
        Card("rtx-4090", 165e12, 23.5, 1.008e12),
    )
}


def card_named(device_name: str) -> Card | None:
    """Return the card that shares the most words with a name such as `h100` or `NVIDIA A100-SXM4-40GB`."""
    words = set(device_name.lower().replace("-", " ").split())
    fitting = [card for card in CARDS.values() if set(card.name.split("-")) <= words]
    return max(fitting, key=lambda card: len(card.name), default=None)


def card_of(device: torch.device) -> Card | None:
    return card_named(torch.cuda.get_device_name(device)) if device.type == "cuda" else None


@dataclass(frozen=True)
class FlopCounter:
    """This counts the FLOPs of a forward pass's matrix products. The backward pass takes twice as many."""

    per_token: float  # These are the linear layers' FLOPs. Only the experts that a token uses count.
    per_pair: float  # These are attention's FLOPs for a query and one key that it sees.
    per_logit_row: float

    @classmethod
    def of(cls, backbone: Any) -> "FlopCounter":
        """`backbone` is a causal LM of transformers. It may be on the meta device, or sharded by ZeRO-3."""
        config = backbone.config.get_text_config()
        table = backbone.get_input_embeddings().weight
        experts = getattr(config, "num_local_experts", None) or getattr(config, "num_experts", None) or 1
        chosen = getattr(config, "num_experts_per_tok", None) or getattr(config, "top_k_experts", None) or experts
        active = chosen / experts
        decoder = backbone.base_model if config is backbone.config else backbone.get_decoder()  # Vision is left out.
        weights = sum(
            _size(weight) * (active if ".experts." in name else 1)
            for name, weight in named_weights(decoder)
            if weight is not table and len(getattr(weight, "ds_shape", weight.shape)) > 1
        )
        per_pair = 4 * sum(heads * width for heads, _, width in attention_shapes(config))
        return cls(2 * weights, per_pair, 2 * _size(table))

    def forward(self, lengths: Sequence[int], logit_rows: int = 0) -> float:
        """Return the forward FLOPs of whole sequences, with the LM head applied at `logit_rows` positions."""
        pairs = sum(length * (length + 1) // 2 for length in lengths)
        return self.per_token * sum(lengths) + self.per_pair * pairs + self.per_logit_row * logit_rows


def _size(weight: nn.Parameter) -> int:
    return getattr(weight, "ds_numel", weight.numel())  # ZeRO-3 empties the tensor itself.


class Throughput:
    """This times an update, from a call of `start` to one of `measure`."""

    def __init__(self, device: torch.device, ranks: int = 1) -> None:
        self._device, self._ranks, self._card = device, ranks, card_of(device)
        self.start()

    def start(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(self._device)
        self._started = time.perf_counter()

    def measure(self, tokens: int, flops: float) -> dict[str, float]:
        """`tokens` and `flops` count all ranks, and the memory is this rank's. Only a known card has an `mfu`."""
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
            peak = torch.cuda.max_memory_allocated(self._device)
        else:
            peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        seconds = time.perf_counter() - self._started
        metrics = {"tokens_per_second": tokens / seconds, "peak_memory_gib": peak / 2**30}
        return metrics | ({"mfu": flops / (seconds * self._ranks * self._card.flops)} if self._card else {})
