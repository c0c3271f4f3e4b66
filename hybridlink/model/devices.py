"""These functions choose the device and the precision, copy values to it, and check GPU fast paths at start-up."""

import ctypes
import os
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hybridlink.errors import InputError
from hybridlink.utils.console import log


def pick_device(asked: torch.device | str | None = None) -> torch.device:
    if asked:
        try:
            return torch.empty(0, device=asked).device
        except (RuntimeError, AssertionError) as error:  # A build without CUDA raises AssertionError.
            raise InputError(f"device {asked}: {str(error).splitlines()[0]}") from None
    if not torch.cuda.is_available():
        return torch.device("cpu")
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))


def pick_dtype(device: torch.device, asked: str | None = None) -> torch.dtype:
    if asked:
        return getattr(torch, asked)
    native_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if native_bf16 else torch.float32


def training_dtype(cpu_bf16: bool) -> torch.dtype:
    """Return the dtype of matrix products in training. A CPU without bf16 instructions would emulate them, slowly."""
    device = pick_device()
    native_bf16 = device.type == "cpu" and any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_bf16")))
    return torch.bfloat16 if cpu_bf16 and native_bf16 else pick_dtype(device)


def upload(values: Tensor | Iterable[Any], device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Copy values to `device` without making the host wait for it, as a copy from pageable memory might."""
    values = values if isinstance(values, Tensor | np.ndarray) else [*values]
    source, on_gpu = torch.as_tensor(values, dtype=dtype, device="cpu").contiguous(), device.type == "cuda"
    staged = torch.empty(source.shape, dtype=source.dtype, pin_memory=on_gpu)
    ctypes.memmove(staged.data_ptr(), source.data_ptr(), source.nbytes)  # torch's copy would wake its thread pool.
    return staged.to(device, non_blocking=on_gpu)


def passes_check(what: str, otherwise: str, agrees: Callable[[], bool]) -> bool:
    """Tell whether a fast path runs and agrees with its reference. If not, log why, and what runs instead."""
    try:
        if agrees():
            return True
        reason = "its result differs from the reference"
    except Exception as error:  # Compilers and drivers raise all kinds of errors.
        reason = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
    log.warning("%s failed its start-up check (%s); %s.", what, reason, otherwise)
    return False


def tolerance(dtype: torch.dtype) -> float:
    """Return the relative error that rounding can explain, through all the layers of a model."""
    return 2e-3 if dtype == torch.float32 else 0.1


def close(ours: Tensor, expected: Tensor) -> bool:
    """Compare two tensors [rows, width] row by row. A row that is not finite in the reference is skipped."""
    limit = tolerance(ours.dtype) * expected.float().norm(dim=1)
    return bool((((ours.float() - expected.float()).norm(dim=1) <= limit) | ~limit.isfinite()).all())
