"""A Ray actor holds each learner rank, which can send its weights to the workers."""

from typing import Any

import torch

from hybridlink.model.weights import Bucket, Shapes, weight_buckets
from hybridlink.training.estimate.micro_batches import fit_rl
from hybridlink.training.rl.learner import Learner
from rollout.distributed.transports import Endpoint


class LearnerRank(Learner, Endpoint):
    _bucket: Bucket | None = None

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.config = fit_rl(self.config, self.ranks, self.sharding)

    def start_sending(self, sends: bool) -> None:
        """All ranks go through the buckets, as ZeRO-3 gathers each. Only those that send keep a copy."""
        self._outgoing = weight_buckets(self.model, self.dtype, keep=sends)

    def pack_next(self) -> Shapes | None:
        """Pack the next bucket and return its shapes, or None after the last."""
        self._bucket = None  # The next bucket can then take its memory.
        self._bucket = next(self._outgoing, None)
        return self._bucket.shapes if self._bucket else None

    def send(self, transport: str) -> Any:
        assert self._bucket is not None
        return self.transports[transport].send(self._bucket.data)

    def free_memory(self) -> None:
        """Give back what torch has cached, the buckets that were shared included, for a worker on the same GPU."""
        if self.model.device.type == "cuda":
            torch.cuda.ipc_collect()
        torch.cuda.empty_cache()
