"""Products of a few rows with a large matrix, which is what decoding on a CPU spends its time on.

BLAS rearranges the weights for every product, and for few rows that takes longer than multiplying.
"""

import functools
import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.weak import WeakIdKeyDictionary

_MOST_ROWS = 128
_LEAST_WEIGHTS = 1 << 16  # below this, the extra calls cost more than they save
_MOST_PACKED = 1 << 29  # weights in this process that get a second copy: 2 GiB
_packed = WeakIdKeyDictionary()  # from a weight to that copy, or to None


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear`, for weights that stay as they are until `forget_packed`."""
    rows = inputs.numel() // inputs.size(-1)
    if not (inputs.is_cpu and torch.is_inference_mode_enabled() and 0 < rows <= _MOST_ROWS and _is_large(weight)):
        return F.linear(inputs, weight, bias)
    if not _packing_pays():
        return _sliced(inputs, weight, bias, rows)
    if rows == 1 or (packed := _pack(weight)) is None:
        return F.linear(inputs, weight, bias)
    return torch.ops.mkl._mkl_linear(inputs, packed, weight, bias, rows)


def forget_packed() -> None:
    _packed.clear()


@functools.cache
def _packing_pays() -> bool:
    """MKL can rearrange the weights once and for all, but it has its fast kernels for Intel's processors alone."""
    return hasattr(torch.ops.mkl, "_mkl_linear") and "Intel" in torch.cpu.get_capabilities().get("cpu_name", "")


def _pack(weight: Tensor) -> Tensor | None:
    if weight not in _packed:
        held = sum(other.numel() for other, copy in _packed.items() if copy is not None)
        fits = weight.dtype == torch.float32 and held + weight.numel() <= _MOST_PACKED
        _packed[weight] = torch.ops.mkl._mkl_reorder_linear_weight(weight, _MOST_ROWS // 4) if fits else None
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


def use_thin_products(model: nn.Module) -> None:
    """Put a `ThinLinear` with the same parameters in the place of each large linear layer on the CPU."""
    for name, module in list(model.named_modules()):
        if type(module) is nn.Linear and module.weight.is_cpu and _is_large(module.weight):
            model.set_submodule(name, ThinLinear(module))


def _is_large(weight: Tensor) -> bool:
    return weight.numel() >= _LEAST_WEIGHTS
