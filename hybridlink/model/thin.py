"""Products of a few rows with a large matrix, which is what decoding on a CPU spends its time on."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

_MOST_ROWS = 128
_LEAST_WEIGHTS = 1 << 16  # below this, the extra calls cost more than they save


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear`. For few rows each thread takes a slice of the weights, as the left operand: BLAS shares the work
    out poorly otherwise, and spends longer on repacking the weights than on multiplying."""
    rows = inputs.numel() // inputs.size(-1)
    if not (inputs.is_cpu and torch.is_inference_mode_enabled() and 0 < rows <= _MOST_ROWS and _is_large(weight)):
        return F.linear(inputs, weight, bias)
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
