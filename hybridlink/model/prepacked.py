"""Decoding on a CPU spends its time on products of a few rows with a large matrix, which this module speeds up.

BLAS rearranges the weights for every product, and for few rows that takes longer than multiplying.
"""

import functools
import math
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.weak import WeakIdKeyDictionary

Library = Literal["mkl", "onednn"]
_MOST_ROWS = 128  # With more rows than this, only oneDNN gains.
_LEAST_WEIGHTS = 1 << 16  # For a smaller matrix, the extra calls cost more than they save.
_LEAST_WIDE = 2048  # From this width on, oneDNN gains with AVX2 too, and needs no second copy for it.
_MOST_PACKED = 2 << 30  # At most this many bytes of weights in a process get a second copy.
_packed = WeakIdKeyDictionary()  # This maps a weight to its prepacked copy, or to None.


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Compute `F.linear`, for weights that stay as they are until `clear_prepacked`."""
    if not inputs.is_cpu or torch.compiler.is_compiling():
        return F.linear(inputs, weight, bias)
    rows = inputs.numel() // inputs.size(-1)
    if not (torch.is_inference_mode_enabled() and rows and weight.numel() >= _LEAST_WEIGHTS):
        return F.linear(inputs, weight, bias)
    library = _packer(weight.dtype)
    if library == "onednn" and (packed := _pack(weight, library)) is not None:
        return torch.ops.mkldnn._linear_pointwise(inputs, packed, bias, "none", [], "")
    if library == "mkl" and 1 < rows <= _MOST_ROWS and (packed := _pack(weight, library)) is not None:
        return torch.ops.mkl._mkl_linear(inputs, packed, weight, bias, rows)
    if library is None and _is_wide(weight):
        return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
    if library is None and rows <= _MOST_ROWS:
        return _sliced(inputs, weight, bias, rows)
    return F.linear(inputs, weight, bias)


def clear_prepacked() -> None:
    _packed.clear()


@functools.cache
def _packer(dtype: torch.dtype) -> Library | None:
    """Return the library that gains on this CPU by rearranging the weights once and for all.

    MKL has its fast kernels for Intel's processors alone, and oneDNN's need AVX-512.
    """
    intel = "Intel" in torch.cpu.get_capabilities().get("cpu_name", "")
    if dtype == torch.float32 and intel and hasattr(torch.ops.mkl, "_mkl_linear"):
        return "mkl"
    wide = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
    return "onednn" if wide and dtype in (torch.float32, torch.bfloat16) else None


def _pack(weight: Tensor, library: Library) -> Tensor | None:
    if weight not in _packed:
        held = sum(other.nbytes for other, copy in _packed.items() if copy is not None)
        reorder = (
            torch.ops.mkl._mkl_reorder_linear_weight if library == "mkl" else torch.ops.mkldnn._reorder_linear_weight
        )
        _packed[weight] = reorder(weight, _MOST_ROWS // 4) if held + weight.nbytes <= _MOST_PACKED else None
    return _packed[weight]


def _sliced(inputs: Tensor, weight: Tensor, bias: Tensor | None, rows: int) -> Tensor:
    """Each thread takes a slice of the weights, as the left operand."""
    slices = math.gcd(len(weight), torch.get_num_threads())
    columns = inputs.reshape(rows, -1).T.expand(slices, -1, -1)
    output = torch.bmm(weight.unflatten(0, (slices, -1)), columns).view(-1, rows).T.contiguous()
    return (output if bias is None else output + bias).view(*inputs.shape[:-1], -1)


class ThinLinear(nn.Linear):
    def __init__(self, stock: nn.Linear) -> None:
        super().__init__(stock.in_features, stock.out_features, device="meta")
        self.weight, self.bias = stock.weight, stock.bias

    def forward(self, inputs: Tensor) -> Tensor:
        return linear(inputs, self.weight, self.bias)


def use_prepacked_linears(model: nn.Module) -> None:
    """Put a `ThinLinear` with the same parameters in the place of each large linear layer on the CPU."""
    for name, module in list(model.named_modules()):
        if type(module) is nn.Linear and module.weight.is_cpu and module.weight.numel() >= _LEAST_WEIGHTS:
            model.set_submodule(name, ThinLinear(module))


def _is_wide(weight: Tensor) -> bool:
    avx2 = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX2"
    return avx2 and weight.dtype == torch.float32 and min(weight.shape) >= _LEAST_WIDE
