"""These plans attend over the paged KV cache. Decode reads the pages in place, and prefill gathers them once."""

import functools
import itertools
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from hybridlink.model.attention import Kernel, Packed
from hybridlink.model.devices import close, passes_check, upload
from rollout.engine.kv_store import CPU_KEY_ORDER, CPU_VALUE_ORDER, KVStore, Places, locate
from rollout.engine.pages import PAGE_SIZE, pages_for


@dataclass(frozen=True)
class PageIndex:
    """Query `i` sees `lengths[i]` positions, the last being its own, on the pages listed from `pages[starts[i]]` on."""

    pages: Tensor
    starts: Tensor
    lengths: Tensor


@torch.library.custom_op("hybridlink::paged_decode", mutates_args=())
def paged_decode(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    pages: Tensor,
    starts: Tensor,
    lengths: Tensor,
    scale: float,
    window: int,
    softcap: float,
) -> Tensor:
    """Attend from `query` [queries, heads, width] to a `KVStore`'s pools.

    A `window` or `softcap` of 0 is none. This is an operator so that `torch.compile` calls it as it is.
    """
    if query.is_cpu:
        bags = Bags(PageIndex(pages, starts, lengths), window, query.size(1), keys)
        return bags.attend(query, keys, values, scale, softcap)
    from rollout.engine import triton_attention

    with torch.cuda.device(query.device):
        return triton_attention.paged_decode(query, keys, values, pages, starts, lengths, scale, window, softcap)


@paged_decode.register_fake
def _paged_decode_shape(query: Tensor, keys: Tensor, values: Tensor, *_: object) -> Tensor:
    return query.new_empty(*query.shape[:2], values.size(3))


def decode(kernel: Kernel, query: Tensor, keys: Tensor, values: Tensor, index: PageIndex) -> Tensor:
    options = float(kernel.scale), kernel.window or 0, float(kernel.softcap or 0)
    return paged_decode(query, keys, values, index.pages, index.starts, index.lengths, *options)


class Bags:
    """This is decode attention on a CPU. Both products are weighted sums of the pool's rows, as in `embedding_bag`.

    A page's scores are the sum of its keys' components, weighted by the query's; the output is the sum of the values,
    weighted by the scores' softmax. The indices serve every layer of that shape.
    """

    def __init__(self, index: PageIndex, window: int, heads: int, keys: Tensor) -> None:
        kv_heads, width = keys.shape[2:]
        lengths = index.lengths[:, None, None]
        first = (lengths - window).clamp(min=0) if window else torch.zeros_like(lengths)
        count = int(((lengths - 1) // PAGE_SIZE - first // PAGE_SIZE).max()) + 1
        numbers = first // PAGE_SIZE + torch.arange(count)[:, None]  # [queries, pages, 1]
        positions = numbers * PAGE_SIZE + torch.arange(PAGE_SIZE)
        seen = (positions >= first) & (positions < lengths)
        self._unseen = ~seen.flatten(1)[:, None]

        live = seen.any(2)[:, None].expand(-1, heads, -1)
        row, head, number = live.nonzero().unbind(1)
        page = index.pages[index.starts[row] + numbers[row, number, 0]]
        block = (page * kv_heads + head // (heads // kv_heads)).int()[:, None]
        self._queries = row * heads + head
        self._live = self._queries * count + number
        self._key_rows = (block * width + torch.arange(width, dtype=torch.int32)).flatten()
        self._key_bags = _offsets(live.flatten() * width)
        # An unseen position may hold another sequence's NaN, which a weight of 0 would not hide: read a seen one.
        offsets = torch.where(seen, torch.arange(PAGE_SIZE), seen.int().argmax(2, keepdim=True)).int()
        self._value_rows = (block * PAGE_SIZE + offsets[row, number]).flatten()
        self._value_bags = _offsets(live.sum(2).flatten() * PAGE_SIZE)

    def attend(self, query: Tensor, keys: Tensor, values: Tensor, scale: float, softcap: float | None) -> Tensor:
        components = (query * scale).flatten(0, 1).index_select(0, self._queries)
        scores = _weighted_sums(keys.permute(CPU_KEY_ORDER), self._key_rows, self._key_bags, components)
        scores = scores.view(*query.shape[:2], -1)
        if softcap:
            scores = torch.tanh(scores / softcap) * softcap
        weights = scores.masked_fill_(self._unseen, -torch.inf).softmax(-1)
        weights = weights.view(-1, PAGE_SIZE).index_select(0, self._live)
        output = _weighted_sums(values.permute(CPU_VALUE_ORDER), self._value_rows, self._value_bags, weights)
        return output.view(*query.shape[:2], -1)


def _offsets(sizes: Tensor) -> Tensor:
    return (sizes.cumsum(0) - sizes).int()


def _weighted_sums(pool: Tensor, rows: Tensor, bags: Tensor, weights: Tensor) -> Tensor:
    return torch.embedding_bag(pool.view(-1, pool.size(3)), rows, bags, per_sample_weights=weights.view(-1))[0]


class Gathered:
    """In a prefill the queries are the last `counts[i]` of `lengths[i]` positions, on the pages of `tables[i]`."""

    def __init__(self, counts: list[int], lengths: list[int], tables: list[list[int]], device: torch.device) -> None:
        self._packed = Packed(counts, device, lengths)
        tables = [table[: pages_for(length)] for table, length in zip(tables, lengths, strict=True)]
        starts = itertools.accumulate((len(table) * PAGE_SIZE for table in tables), initial=0)
        real = np.concatenate(
            [np.arange(start, start + length) for start, length in zip(starts, lengths, strict=False)]
        )
        self._pages = upload([*itertools.chain(*tables)], device)
        self._real = upload(real, device) if len(tables) > 1 else slice(lengths[0])
        self._has_past = counts != lengths

    def attend(self, kernel: Kernel, query: Tensor, keys: Tensor, values: Tensor, *own: Tensor) -> Tensor:
        """`own` holds the queries' own keys and values, which spare the gather where nothing comes before them."""
        if self._has_past or not own:
            own = tuple(pool.index_select(0, self._pages).flatten(0, 1)[self._real] for pool in (keys, values))
        return _by_position(self._packed.attend(0, kernel, *map(_by_head, (query, *own))))


@dataclass(frozen=True)
class DecodeAttention:
    """In a CUDA graph's attention plan, every position is a decode query, and shapes are static."""

    store: KVStore
    places: Places
    index: PageIndex

    def attend(self, layer: int, kernel: Kernel, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        keys, values = self.store.write(layer, self.places, _by_position(key), _by_position(value))
        return _by_head(decode(kernel, _by_position(query), keys, values, self.index))


class MixedAttention:
    """In an eager pass's attention plan, the decode queries of `index` come first, and then `prefill`'s."""

    def __init__(self, store: KVStore, slots: Tensor, index: PageIndex, prefill: Gathered | None) -> None:
        self._store, self._places, self._index, self._prefill = store, locate(slots), index, prefill
        self._bags: dict[tuple[object, ...], Bags] = {}
        self.gathered_decode = False  # The kernel has failed its check.

    def attend(self, layer: int, kernel: Kernel, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        query, key, value = map(_by_position, (query, key, value))
        keys, values = self._store.write(layer, self._places, key, value)
        split = len(self._index.lengths)
        outputs = [self._decode(kernel, query[:split], keys, values)] if split else []
        if self._prefill:
            outputs.append(self._prefill.attend(kernel, query[split:], keys, values, key[split:], value[split:]))
        return _by_head(torch.cat(outputs) if len(outputs) > 1 else outputs[0])

    def _decode(self, kernel: Kernel, query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        if query.is_cpu:
            if (shape := (kernel.window, query.size(1), keys.shape)) not in self._bags:
                self._bags[shape] = Bags(self._index, kernel.window or 0, query.size(1), keys)
            return self._bags[shape].attend(query, keys, values, kernel.scale, kernel.softcap)
        if kernel_works(kernel, query.size(1), keys.shape[2:], values.size(3), query.dtype, query.device):
            return decode(kernel, query, keys, values, self._index)
        self.gathered_decode = True
        return self._fallback.attend(kernel, query, keys, values)

    @functools.cached_property
    def _fallback(self) -> Gathered:
        return reference(self._index)


def reference(index: PageIndex) -> Gathered:
    """Decode by gathering each query's keys and values."""
    pages, lengths = index.pages.tolist(), index.lengths.tolist()
    tables = [pages[start : start + pages_for(end)] for start, end in zip(index.starts.tolist(), lengths, strict=True)]
    return Gathered([1] * len(lengths), lengths, tables, index.pages.device)


@functools.cache
def kernel_works(
    kernel: Kernel, heads: int, key_shape: tuple[int, int], value_width: int, dtype: torch.dtype, device: torch.device
) -> bool:
    """Check `paged_decode` against its reference, once for each kind of layer."""

    def agrees() -> bool:
        generator, lengths = torch.Generator().manual_seed(0), [1, 16, 77, 2500]
        starts = [0, *itertools.accumulate(map(pages_for, lengths))]
        store, slots = KVStore(starts[-1], device), starts[-1] * PAGE_SIZE
        shapes = (len(lengths), heads, key_shape[1]), (slots, *key_shape), (slots, key_shape[0], value_width)
        query, key, value = (torch.randn(shape, generator=generator).to(device, dtype) for shape in shapes)
        keys, values = store.write(0, locate(torch.arange(slots, device=device)), key, value)
        pages = torch.randperm(starts[-1], generator=generator).to(device, torch.int32)
        index = PageIndex(pages, torch.tensor(starts[:-1], device=device), torch.tensor(lengths, device=device))
        expected = reference(index).attend(kernel, query, keys, values)
        return close(decode(kernel, query, keys, values, index).flatten(1), expected.flatten(1))

    return passes_check("The paged attention kernel", "decode gathers the KV cache, without CUDA graphs", agrees)


def _by_position(states: Tensor) -> Tensor:
    """Reshape transformers' [1, heads, positions, width] to [positions, heads, width]."""
    return states[0].transpose(0, 1)


def _by_head(states: Tensor) -> Tensor:
    return states.transpose(0, 1)[None]
