"""Device and precision for this machine."""

import os

import torch

from hybridlink.errors import InputError


def pick_device(asked: torch.device | str | None = None) -> torch.device:
    if asked:
        try:
            return torch.empty(0, device=asked).device
        except (RuntimeError, AssertionError) as error:  # a build without CUDA raises the latter
            raise InputError(f"device {asked}: {str(error).splitlines()[0]}") from None
    if not torch.cuda.is_available():
        return torch.device("cpu")
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))


def pick_dtype(device: torch.device, asked: str | None = None) -> torch.dtype:
    if asked:
        return getattr(torch, asked)
    native_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if native_bf16 else torch.float32
