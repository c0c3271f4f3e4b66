"""These copies between the host and the device make neither wait for the other."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor


def upload(values: Tensor | np.ndarray | Sequence[object], device: torch.device) -> Tensor:
    """Copy values to `device`. They go through pinned memory, as a copy from pageable memory may block."""
    tensor = values.detach().cpu() if isinstance(values, Tensor) else torch.from_numpy(np.asarray(values))
    staged = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=device.type == "cuda")
    if tensor.numel():  # numpy copies on this thread, where torch would wake its thread pool.
        staged.view(-1).view(torch.uint8).numpy()[:] = tensor.contiguous().view(-1).view(torch.uint8).numpy()
    return staged.to(device, non_blocking=device.type == "cuda")


class Download:
    """A copy of tensors to the host, which starts at once and is awaited later."""

    def __init__(self, *tensors: Tensor) -> None:
        device = tensors[0].device
        self._copies = [tensor.to("cpu", non_blocking=device.type == "cuda") for tensor in tensors]
        self._copied = torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None

    def done(self) -> bool:
        return self._copied is None or self._copied.query()

    def result(self) -> list[Tensor]:
        if self._copied is not None:
            self._copied.synchronize()
        return self._copies
