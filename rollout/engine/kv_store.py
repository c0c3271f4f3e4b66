"""The store holds the KV cache's tensors, and cuts slices out of them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from hybridlink.errors import InputError
from hybridlink.model.devices import upload
from rollout.engine.pages import PAGE_SIZE

KeysValues = tuple[Tensor, Tensor]
Places = tuple[Tensor, Tensor]  # These are the page of each slot, and its offset in that page.
# A CPU keeps [pages, positions, heads, width] in these orders, so that the rows which `embedding_bag` sums come last.
CPU_KEY_ORDER, CPU_VALUE_ORDER = (0, 2, 3, 1), (0, 2, 1, 3)


@dataclass(frozen=True)
class KVSlice:
    """These keys and values were cut out of a KV cache. They keep the positions at which they were computed."""

    layers: dict[int, KeysValues]  # Each is [length, heads, width], on the CPU and outside the cache's budget.
    length: int
    end: int  # The next input takes this position.

    @staticmethod
    def join(parts: Sequence["KVSlice"]) -> "KVSlice":
        """Concatenate slices. The next position is the largest of their ends."""
        layers = {}
        for layer in parts[0].layers:
            keys, values = zip(*(part.layers[layer] for part in parts), strict=True)
            layers[layer] = torch.cat(keys), torch.cat(values)
        return KVSlice(layers, sum(part.length for part in parts), max(part.end for part in parts))


def locate(slots: Tensor) -> Places:
    return slots // PAGE_SIZE, slots % PAGE_SIZE


class KVStore:
    """Each layer has a pool of keys and one of values, [pages, PAGE_SIZE, heads, width]. A slot is a place in it."""

    def __init__(self, pages: int, device: torch.device) -> None:
        self._pages, self._device = pages, device
        self.layers: dict[int, KeysValues] = {}  # A layer's first write shows its shape, and allocates its pools.

    def write(self, layer: int, places: Places, key: Tensor, value: Tensor) -> KeysValues:
        """Store `key` and `value` [slots, heads, width], and return the layer's pools."""
        if layer not in self.layers:
            self.layers[layer] = self._allocate(key, CPU_KEY_ORDER), self._allocate(value, CPU_VALUE_ORDER)
        keys, values = self.layers[layer]
        keys[places], values[places] = key, value
        return keys, values

    def erase(self, slots: Tensor) -> None:
        for pool in self._pools():
            pool[locate(slots)] = 0

    def copy_pages(self, sources: list[int], targets: list[int]) -> None:
        """Copy pages in every layer. All sources are read before any target is written."""
        source, target = upload([sources, targets], self._device)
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
