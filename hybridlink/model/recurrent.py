"""This module runs recurrent layers (gated delta net, Mamba 2, short convolutions) on a row of packed sequences.

Transformers' own modules and kernels do the work. Each recurrent layer gets the row's sequences as the rows of a batch,
so no state crosses from one sequence to the next.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import DynamicCache

from hybridlink.model.devices import close

_LAYER_TYPES = {"linear_attention", "conv", "hybrid", "hybrid_sliding"}
_MOST_PADDED = 1.5  # A padded batch may have this many times its real positions.

# The recurrent layers carry these tensors [sequences, ...]. A key is the layer, the cache's attribute and an index.
State = dict[tuple[int, str, int], Tensor]


def is_recurrent(config: Any) -> bool:
    return not _LAYER_TYPES.isdisjoint(getattr(config.get_text_config(), "layer_types", None) or ())


class MixerBatches:
    """A recurrent layer runs the sequences of one packed row in these batches."""

    def __init__(self, batches: Sequence[Sequence[range]], device: torch.device, caches: Sequence[Any] = ()) -> None:
        """Each range holds one sequence's places in the row. A batch with a cache has sequences of equal length."""
        self._caches = caches or [None] * len(batches)
        self._places: list[Tensor] = []  # Each batch has one of the shape [sequences, longest].
        order, offset = np.empty(sum(len(places) for batch in batches for places in batch), np.int64), 0
        for batch in batches:
            starts, lengths = np.array([(places.start, len(places)) for places in batch]).T[:, :, None]
            steps = np.arange(lengths.max())
            # A short sequence repeats its last position, which a causal layer never looks back from.
            places, real = starts + np.minimum(steps, lengths - 1), steps < lengths
            order[places[real]] = offset + np.flatnonzero(real)
            offset += places.size
            self._places.append(torch.from_numpy(places).to(device, non_blocking=True))
        self._order = torch.from_numpy(order).to(device, non_blocking=True)
        self.layers_run = 0

    @classmethod
    def of_whole(cls, lengths: Sequence[int], device: torch.device, single: bool) -> "MixerBatches":
        """Batch whole sequences of similar length. With `single`, there is one batch however much it is padded."""
        ends = np.cumsum(lengths).tolist()
        ranges = [range(end - length, end) for end, length in zip(ends, lengths, strict=True) if length]
        batches: list[list[range]] = []
        for places in sorted(ranges, key=len, reverse=True):
            if batches and (single or len(batches[-1][0]) <= _MOST_PADDED * len(places)):
                batches[-1].append(places)
            else:
                batches.append([places])
        return cls(batches, device)

    def run(self, mixer: Callable[[Tensor, Any], Tensor], hidden: Tensor) -> Tensor:
        """Apply one layer to `hidden` [1, positions, width]."""
        self.layers_run += 1
        outputs = [mixer(hidden[0, places], cache) for places, cache in zip(self._places, self._caches, strict=True)]
        return torch.cat([output.flatten(0, 1) for output in outputs]).index_select(0, self._order)[None]


def find_mixers(backbone: nn.Module) -> dict[nn.Module, str]:
    """Return the recurrent modules, each with the name of the argument by which it takes a cache."""
    return {
        module: name
        for module in backbone.modules()
        if any(isinstance(child, nn.Conv1d) for child in module.children())
        for name in ("cache_params", "past_key_values")
        if name in inspect.signature(type(module).forward).parameters
    }


def accept_packed_rows(backbone: nn.Module) -> None:
    """Let each recurrent module take `MixerBatches` as `seq_idx`, the one argument that all architectures pass on."""
    for module, cache_argument in find_mixers(backbone).items():
        module.forward = functools.partial(_forward, module.forward, cache_argument)


def _forward(stock: Callable[..., Tensor], cache_argument: str, hidden_states: Tensor, **kwargs: Any) -> Tensor:
    if not isinstance(batches := kwargs.get("seq_idx"), MixerBatches):
        return stock(hidden_states, **kwargs)
    return batches.run(lambda hidden, cache: stock(hidden, **{cache_argument: cache}), hidden_states)


def cache_of(config: Any, state: State) -> Any:
    """Return a transformers cache over the tensors of `state`, which the layers then update in place."""
    cache = DynamicCache(config=config)
    for (index, kind, number), tensor in state.items():
        layer: Any = cache.layers[index]
        getattr(layer, kind)[number] = tensor
        getattr(layer, f"is_{kind}_initialized")[number] = layer.has_previous_state[number] = True
        if kind == "conv_states":
            layer.conv_kernel_size[number] = tensor.size(-1)
    return cache


@torch.no_grad()
def initial_state(backbone: Any) -> State:
    """Return the state of one sequence that has not begun, which is all zeros. A short pass shows its shapes."""
    cache = DynamicCache(config=backbone.config)
    for module, cache_argument in find_mixers(backbone).items():
        module(_probe(backbone), **{cache_argument: cache})
    return {
        (index, kind, number): torch.zeros_like(tensor)
        for index, layer in enumerate(cache.layers)
        for kind in ("conv_states", "recurrent_states")
        for number, tensor in getattr(layer, kind, {}).items()
        if tensor is not None
    }


@torch.no_grad()
def continues_from_state(backbone: Any) -> bool:
    """Check that a recurrent layer gives the same output in pieces, as generation feeds it, as in one pass."""
    module, cache_argument = next(iter(find_mixers(backbone).items()))
    hidden, cache = _probe(backbone), cache_of(backbone.config, initial_state(backbone))
    pieces = [module(piece, **{cache_argument: cache}) for piece in hidden.split([3, 1, 3], dim=1)]
    return close(torch.cat(pieces, dim=1)[0], module(hidden)[0])


def _probe(backbone: Any) -> Tensor:
    table = backbone.get_input_embeddings().weight
    return torch.randn(1, 7, table.size(1), generator=torch.Generator().manual_seed(0)).to(table)
