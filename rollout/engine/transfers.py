"""A download copies tensors from the device without making the host wait for them."""

import torch
from torch import Tensor


class Download:
    """The copy starts at once, and `result` waits for it."""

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
