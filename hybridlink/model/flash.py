"""Variable-length flash attention takes all the sequences of a packed row in one call."""

import functools
import inspect
import itertools

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention.varlen import varlen_attn

from hybridlink.model.devices import close, passes_check

_HALF = (torch.bfloat16, torch.float16)
_TAKES_GQA = "enable_gqa" in inspect.signature(varlen_attn).parameters  # torch 2.11 lacks it.


class Varlen:
    """Sequence `i` has `lengths[i]` queries, which are the last of its `contexts[i]` positions."""

    def __init__(self, lengths: list[int], contexts: list[int], device: torch.device) -> None:
        bounds = [[0, *itertools.accumulate(sizes)] for sizes in (lengths, contexts)]
        self._bounds = [torch.tensor(ends, dtype=torch.int32).to(device, non_blocking=True) for ends in bounds]
        self._longest = max(lengths), max(contexts)

    @staticmethod
    def takes(query: Tensor, value: Tensor) -> bool:
        width = query.size(-1)
        return _compute_dtype(query) in _HALF and width == value.size(-1) and width % 8 == 0 and width <= 256

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        """All tensors are [positions, heads, width]."""
        dtype, group = _compute_dtype(query), query.size(1) // key.size(1)
        if not _TAKES_GQA and group > 1:
            key, value = key.repeat_interleave(group, dim=1), value.repeat_interleave(group, dim=1)
        options = {"scale": scale, "window_size": (window - 1 if window else -1, 0)}
        options |= {"enable_gqa": True} if _TAKES_GQA else {}
        return varlen_attn(query.to(dtype), key.to(dtype), value.to(dtype), *self._bounds, *self._longest, **options)  # type: ignore[arg-type,return-value,call-arg]


def _compute_dtype(query: Tensor) -> torch.dtype:
    """Under autocast the rotary embedding leaves fp32 queries, which SDPA would narrow by itself."""
    return torch.get_autocast_dtype("cuda") if query.is_cuda and torch.is_autocast_enabled("cuda") else query.dtype


def flash_works(device: torch.device) -> bool:
    return device.type == "cuda" and check_flash(device)


@functools.cache
def check_flash(device: torch.device) -> bool:
    """Check outputs and gradients against SDPA in fp32, with GQA, a sliding window and cached positions."""

    def agrees() -> bool:
        with torch.inference_mode(False), torch.enable_grad(), torch.autocast(device.type, enabled=False):
            return _agrees([5, 1, 150], [5, 1, 150], None, device) and _agrees([3, 1, 70], [40, 90, 200], 33, device)

    return passes_check("Flash attention", "SDPA runs on each sequence", agrees)


def _agrees(lengths: list[int], contexts: list[int], window: int | None, device: torch.device) -> bool:
    generator = torch.Generator().manual_seed(0)
    shapes = (sum(lengths), 4, 64), (sum(contexts), 2, 64), (sum(contexts), 2, 64)
    inputs = [torch.randn(shape, generator=generator).to(device, torch.bfloat16).requires_grad_() for shape in shapes]
    ours = Varlen(lengths, contexts, device).attend(inputs[0], inputs[1], inputs[2], 0.1, window)
    masks = []
    for length, context in zip(lengths, contexts, strict=True):
        past = torch.ones(length, context, device=device).tril(context - length)
        masks.append(past.triu(context - length - window + 1) if window else past)
    query, key, value = (part.float().repeat_interleave(4 // part.size(1), dim=1).transpose(0, 1) for part in inputs)
    expected = F.scaled_dot_product_attention(query, key, value, torch.block_diag(*masks) > 0, scale=0.1)
    results = [
        (output, *torch.autograd.grad(output.float().square().sum(), inputs))
        for output in (ours, expected.transpose(0, 1))
    ]
    return all(close(first.reshape(1, -1), second.reshape(1, -1)) for first, second in zip(*results, strict=True))
