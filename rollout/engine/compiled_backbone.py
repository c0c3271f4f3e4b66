"""The compiled decode step runs on a copy of the backbone that shares its weights.

In that copy, projections with one input are one matrix product, and each decoder layer calls one compiled function.
So the compiler sees a single layer, whatever the number of layers, the batch size and the size of the KV cache.
"""

import copy
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves
from transformers.modeling_layers import GradientCheckpointingLayer

from hybridlink.model.attention import Kernel
from hybridlink.model.links.lookahead import Embed, LookaheadLink
from hybridlink.model.prepacked import ThinLinear
from rollout.engine.kv_store import Places
from rollout.engine.paged_attention import DecodeAttention, PageIndex, decode

_SAME_INPUT = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))


def compiled_copy(backbone: Any) -> Any:
    """Return the copy, whose plan is a `DecodeAttention`. The fused weights move, so older graphs are void."""
    shared = [backbone.config, *backbone.parameters(), *backbone.buffers()]
    twin = copy.deepcopy(backbone, {id(part): part for part in shared})
    compiled = torch.compile(_layer_forward, fullgraph=True)
    for layers in [module for module in twin.modules() if isinstance(module, nn.ModuleList)]:
        for index, layer in enumerate(layers):
            if isinstance(layer, GradientCheckpointingLayer):
                _fuse_projections(layer)
                # A layer that referred to itself would keep the weights on the GPU until the next garbage collection.
                layer.forward = functools.partial(_run_layer, compiled, copy.copy(layer), index)
    return twin


def compiled_link(link: LookaheadLink) -> LookaheadLink:
    """Return a copy that shares the link's weights, and calls one compiled step for every token of a chunk."""
    compiled, twin = compile_for_any_batch(link.step, fullgraph=True), copy.copy(link)

    def step(embed: Embed, hidden: Tensor, history: Tensor, offsets: Tensor, earlier: Tensor) -> Any:
        later = earlier.new_zeros(len(earlier), link.max_chunk - 2 - earlier.size(1), *earlier.shape[2:])
        return compiled(embed, hidden, history.contiguous(), offsets, torch.cat([earlier, later], dim=1))

    twin.step = step  # type: ignore[method-assign]
    return twin


def compile_for_any_batch(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """Compile a function whose tensors all have a row for each sequence, once for all batch sizes."""
    compiled = torch.compile(function, **options)

    def call(*arguments: Any) -> Any:
        for argument in arguments:
            if isinstance(argument, Tensor):
                torch._dynamo.maybe_mark_dynamic(argument, 0)
        return compiled(*arguments)

    return call


class _FusedProjection(nn.Module):
    """Several of these project one input. The first to be called computes all, and keeps the others' outputs."""

    def __init__(
        self, name: str, sizes: dict[str, int], weight: Tensor, bias: Tensor | None, kept: dict[str, Tensor]
    ) -> None:
        super().__init__()
        self._name, self._sizes, self._kept = name, sizes, kept
        self.weight = nn.Parameter(weight, requires_grad=False)
        self.bias = None if bias is None else nn.Parameter(bias, requires_grad=False)

    def forward(self, inputs: Tensor) -> Tensor:
        if self._name not in self._kept:
            outputs = F.linear(inputs, self.weight, self.bias).split([*self._sizes.values()], dim=-1)
            self._kept.update(zip(self._sizes, outputs, strict=True))
        return self._kept.pop(self._name)


@torch.inference_mode(False)
def _fuse_projections(layer: nn.Module) -> None:
    for parent in [*layer.modules()]:
        for names in _SAME_INPUT:
            parts: list[Any] = [getattr(parent, name, None) for name in names]
            if any(type(part) not in (nn.Linear, ThinLinear) for part in parts):
                continue
            if len({(part.in_features, part.bias is None) for part in parts}) > 1:
                continue
            weight = _concatenate([part.weight for part in parts])
            bias = None if parts[0].bias is None else _concatenate([part.bias for part in parts])
            sizes = {name: part.out_features for name, part in zip(names, parts, strict=True)}
            kept: dict[str, Tensor] = {}
            for name in names:
                setattr(parent, name, _FusedProjection(name, sizes, weight, bias, kept))


def _concatenate(parameters: list[nn.Parameter]) -> Tensor:
    """Make the parameters views of one tensor. It takes no more memory, and it follows their updates in place."""
    whole = torch.cat([parameter.data for parameter in parameters])
    for parameter, view in zip(parameters, whole.split([*map(len, parameters)]), strict=True):
        parameter.data = view
    return whole


@dataclass(frozen=True)
class _LayerAttention:
    """This plan holds one layer's pools, so that the compiled code does not depend on the layer's number."""

    keys: Tensor
    values: Tensor
    places: Places
    index: PageIndex

    def attend(self, layer: int, kernel: Kernel, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """The tensors are [1, heads, positions, width], and so is the result."""
        self.keys[self.places], self.values[self.places] = key[0].transpose(0, 1), value[0].transpose(0, 1)
        return decode(kernel, query[0].transpose(0, 1), self.keys, self.values, self.index).transpose(0, 1)[None]


def _run_layer(
    compiled: Callable[..., Any], layer: nn.Module, index: int, *arguments: Any, plan: DecodeAttention, **keywords: Any
) -> Any:
    pools, positions = plan.store.layers[index], len(plan.index.lengths)
    for tensor in (*pools, *plan.places, plan.index.pages, plan.index.starts, plan.index.lengths):
        torch._dynamo.maybe_mark_dynamic(tensor, 0)
    for tensor in tree_leaves((arguments, keywords)):
        if isinstance(tensor, Tensor) and tensor.shape[:2] == (1, positions):
            torch._dynamo.maybe_mark_dynamic(tensor, 1)
    return compiled(layer, *arguments, plan=_LayerAttention(*pools, plan.places, plan.index), **keywords)


def _layer_forward(layer: nn.Module, *arguments: Any, **keywords: Any) -> Any:
    return layer.forward(*arguments, **keywords)
