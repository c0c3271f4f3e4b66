"""In this Triton kernel for paged decode attention, each query attends to its sequence's pages in place.

The launch depends on shapes alone, and lengths are read on the device, so a CUDA graph can hold it. A sequence is
split over several programs (flash-decoding), which keeps a GPU busy when there are few sequences or long ones.
"""

# Triton reads a kernel's annotations as its own types.
# ruff: noqa: ANN001, ANN202
# mypy: disable-error-code="no-untyped-def"

import torch
import triton
import triton.language as tl
from torch import Tensor

_PROGRAMS = 2048  # A launch aims for this many programs.
_MOST_SPLITS = 32
_TILE_BYTES = 16 << 10  # One iteration reads this many bytes of keys.


@triton.jit
def _attend_split(
    query, keys, values, pages, starts, lengths, partial, log_totals, scale,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, KEY_WIDTH: tl.constexpr, VALUE_WIDTH: tl.constexpr,
    GROUP_BLOCK: tl.constexpr, KEY_BLOCK: tl.constexpr, VALUE_BLOCK: tl.constexpr, PAGE: tl.constexpr,
    TILE: tl.constexpr, SPLITS: tl.constexpr, WINDOW: tl.constexpr, SOFTCAP: tl.constexpr,
):  # fmt: skip
    kv_head, split, row = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    length = tl.load(lengths + row).to(tl.int32)
    table = pages + tl.load(starts + row)
    first = length * 0
    if WINDOW > 0:
        first = tl.maximum(length - WINDOW, 0)
    share = tl.cdiv(tl.cdiv(length - first, SPLITS), TILE) * TILE
    begin = first + split * share
    end = tl.minimum(begin + share, length)

    # With GQA the query heads of a KV head are the rows of one product, so that its keys are read once.
    members, key_columns, value_columns = tl.arange(0, GROUP_BLOCK), tl.arange(0, KEY_BLOCK), tl.arange(0, VALUE_BLOCK)
    heads = (row * KV_HEADS + kv_head) * GROUP + members
    real, in_key, in_value = members < GROUP, key_columns < KEY_WIDTH, value_columns < VALUE_WIDTH
    q = tl.load(query + heads[:, None] * KEY_WIDTH + key_columns[None, :], real[:, None] & in_key[None, :], 0.0)

    best = tl.full([GROUP_BLOCK], float("-inf"), tl.float32)
    total = tl.zeros([GROUP_BLOCK], tl.float32)
    output = tl.zeros([GROUP_BLOCK, VALUE_BLOCK], tl.float32)
    for tile in range(begin, end, TILE):
        positions = tile + tl.arange(0, TILE)
        seen = positions < end
        page = tl.load(table + positions // PAGE, seen, 0).to(tl.int64)
        slots = (page * PAGE + positions % PAGE) * KV_HEADS + kv_head
        k = tl.load(keys + slots[None, :] * KEY_WIDTH + key_columns[:, None], seen[None, :] & in_key[:, None], 0.0)
        v = tl.load(
            values + slots[:, None] * VALUE_WIDTH + value_columns[None, :], seen[:, None] & in_value[None, :], 0.0
        )
        scores = tl.dot(q, k, input_precision="ieee") * scale
        if SOFTCAP > 0:
            scores = SOFTCAP * (2 * tl.sigmoid(2 * scores / SOFTCAP) - 1)  # This is tanh.
        scores = tl.where(seen[None, :], scores, float("-inf"))
        new_best = tl.maximum(best, tl.max(scores, 1))
        weights, fade = tl.exp(scores - new_best[:, None]), tl.exp(best - new_best)
        total = total * fade + tl.sum(weights, 1)
        output = output * fade[:, None] + tl.dot(weights.to(v.dtype), v, input_precision="ieee")
        best = new_best

    total = tl.where(total == 0, 1.0, total)  # An empty split keeps `best` at -inf, and so gets no weight.
    places = heads * SPLITS + split
    tl.store(log_totals + places, best + tl.log(total), real)
    tl.store(
        partial + places[:, None] * VALUE_WIDTH + value_columns[None, :],
        output / total[:, None],
        real[:, None] & in_value[None, :],
    )


@triton.jit
def _merge_splits(partial, log_totals, output, WIDTH: tl.constexpr, BLOCK: tl.constexpr, SPLITS: tl.constexpr):
    head, columns = tl.program_id(0), tl.arange(0, BLOCK)
    places = head * SPLITS + tl.arange(0, SPLITS)
    logs = tl.load(log_totals + places)
    weights = tl.exp(logs - tl.max(logs, 0))
    parts = tl.load(partial + places[:, None] * WIDTH + columns[None, :], (columns < WIDTH)[None, :], 0.0)
    merged = tl.sum(parts * weights[:, None], 0) / tl.sum(weights, 0)
    tl.store(output + head * WIDTH + columns, merged.to(output.dtype.element_ty), columns < WIDTH)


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
    """See `rollout.engine.paged_attention.paged_decode`. The pools are contiguous."""
    (rows, heads, key_width), (_, page_size, kv_heads, value_width) = query.shape, values.shape
    splits = min(_MOST_SPLITS, triton.next_power_of_2(triton.cdiv(_PROGRAMS, rows * kv_heads)))
    partial = query.new_empty((rows, heads, splits, value_width), dtype=torch.float32)
    log_totals = query.new_empty((rows, heads, splits), dtype=torch.float32)
    output = query.new_empty((rows, heads, value_width))
    group, key_block, value_block = heads // kv_heads, _block(key_width), _block(value_width)
    tile = min(64, max(16, _TILE_BYTES // (key_block * keys.itemsize)))
    _attend_split[kv_heads, splits, rows](
        query.contiguous(), keys, values, pages, starts.contiguous(), lengths.contiguous(), partial, log_totals, scale,
        kv_heads, group, key_width, value_width, _block(group), key_block, value_block, page_size,
        tile, splits, window, softcap, num_warps=4, num_stages=3,
    )  # fmt: skip
    _merge_splits[(rows * heads,)](partial, log_totals, output, value_width, value_block, splits)
    return output


def _block(size: int) -> int:
    """`tl.dot` takes powers of two from 16 on."""
    return max(16, triton.next_power_of_2(size))
