"""The tensors of the KV cache, and slices that are cut out of them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from hybridlink.errors import InputError
from rollout.engine.pages import PAGE_SIZE

KeysValues = tuple[Tensor, Tensor]
Places = tuple[Tensor, Tensor]  # the page of each slot, and its offset there
# The order in memory, on a CPU, of [pages, positions, heads, width]: the rows that `embedding_bag` sums come last.
CPU_KEY_ORDER, CPU_VALUE_ORDER = (0, 2, 3, 1), (0, 2, 1, 3)


@dataclass(frozen=True)
class KVSlice:
    """Keys and values cut out of a KV cache. They keep the positions at which they were computed."""

    layers: dict[int, KeysValues]  # [length, heads, width], on the CPU: outside the cache's budget
    length: int
    end: int  # the position of what comes next

    @staticmethod
    def join(parts: Sequence["KVSlice"]) -> "KVSlice":
        """What follows comes after the longest part."""
        layers = {}
        for layer in parts[0].layers:
            keys, values = zip(*(part.layers[layer] for part in parts), strict=True)
            layers[layer] = torch.cat(keys), torch.cat(values)
        return KVSlice(layers, sum(part.length for part in parts), max(part.end for part in parts))


def locate(slots: Tensor) -> Places:
    return slots // PAGE_SIZE, slots % PAGE_SIZE


class KVStore:
    """For each layer, keys and values as [pages, PAGE_SIZE, heads, width]. A slot is a position in that pool."""

    def __init__(self, pages: int, device: torch.device) -> None:
        self._pages, self._device = pages, device
        self.layers: dict[int, KeysValues] = {}  # each is allocated at its first write, which shows its shape

    def write(self, layer: int, places: Places, key: Tensor, value: Tensor) -> KeysValues:
        """`key` and `value` are [slots, heads, width]. Returns the layer's pool."""
        if layer not in self.layers:
            self.layers[layer] = self._allocate(key, CPU_KEY_ORDER), self._allocate(value, CPU_VALUE_ORDER)
        keys, values = self.layers[layer]
        keys[places], values[places] = key, value
        return keys, values

    def erase(self, slots: Tensor) -> None:
        for pool in self._pools():
            pool[locate(slots)] = 0

    def copy_pages(self, sources: list[int], targets: list[int]) -> None:
        """All are read before any is written."""
        source, target = torch.tensor([sources, targets]).to(self._device, non_blocking=True)
        for pool in self._pools():
            pool[target] = pool[source]

    def cut(self, slots: list[int], end: int) -> KVSlice:
        places = locate(torch.tensor(slots, dtype=torch.long, device=self._device))
        layers = {layer: (keys[places].cpu(), values[places].cpu()) for layer, (keys, values) in self.layers.items()}
        return KVSlice(layers, len(slots), end)

    def paste(self, slots: list[int], part: KVSlice) -> None:
        places = locate(torch.tensor(slots, dtype=torch.long, device=self._device))
        for layer, (keys, values) in part.layers.items():
            self.write(layer, places, keys.to(self._device), values.to(self._device))

    def _pools(self) -> list[Tensor]:
        return [pool for pair in self.layers.values() for pool in pair]

    def _allocate(self, like: Tensor, cpu_order: tuple[int, ...]) -> Tensor:
        shape = (self._pages, PAGE_SIZE, *like.shape[1:])
        try:
            if not like.is_cpu:
                return like.new_empty(shape)
            # Unlike torch, numpy leaves it to the system to fill memory when it is first used, and asks for huge pages.
            memory = torch.from_numpy(np.zeros(math.prod(shape) * like.itemsize, np.uint8)).view(like.dtype)
        except (torch.OutOfMemoryError, MemoryError):
            self.layers.clear()
            raise InputError(
                f"a KV cache of {(self._pages - 1) * PAGE_SIZE} positions does not fit on {self._device}; "
                "lower engine.cache_tokens"
            ) from None
        return memory.view([shape[axis] for axis in cpu_order]).permute([cpu_order.index(axis) for axis in range(4)])
