"""A transport carries a bucket of weights from a learner rank to rollout workers.

Each end holds its own copy of a transport. What `send` returns travels through Ray, and is what `receive` is given.
"""

import functools
import pickle
import socket
import threading
from concurrent.futures import Future
from dataclasses import dataclass
from datetime import timedelta
from multiprocessing.reduction import ForkingPickler
from typing import Any, ClassVar

import torch
import torch.distributed as dist
import torch.multiprocessing
from accelerate.utils import patch_environment
from torch import Tensor

from hybridlink.model.hybrid import HybridModel

_PATIENCE = timedelta(seconds=120)  # A member of a collective waits this long for the others.


class Transport:
    """The ends of a route find their transport by its `name`."""

    name: ClassVar[str]

    def open(self, rank: int, device: torch.device) -> None:
        """All ends call this at once. The sender has rank 0."""

    def send(self, data: Tensor) -> Any:
        raise NotImplementedError

    def receive(self, message: Any, device: torch.device) -> Tensor:
        raise NotImplementedError

    def finish_send(self) -> None:
        """The sender calls this once the receivers have been told to `receive`."""

    def close(self) -> None:
        """Leave nothing waiting for an end that may be dead."""


class ObjectStore(Transport):
    """Buckets go through main memory, which works between any two processes of a cluster."""

    name = "object_store"

    def send(self, data: Tensor) -> Any:
        return data.dtype, data.cpu().view(torch.uint8).numpy()  # Ray shares arrays uncopied, but numpy lacks bf16.

    def receive(self, message: Any, device: torch.device) -> Tensor:
        dtype, array = message
        return torch.tensor(array, device=device).view(dtype)


class Ipc(Transport):
    """The receiver reads the sender's memory, by CUDA IPC on a GPU that both use, or by shared memory on a CPU."""

    name = "ipc"

    def open(self, rank: int, device: torch.device) -> None:
        if device.type == "cpu":  # The default passes file descriptors, which needs related processes.
            torch.multiprocessing.set_sharing_strategy("file_system")

    def send(self, data: Tensor) -> Any:
        return bytes(ForkingPickler.dumps(data))

    def receive(self, message: Any, device: torch.device) -> Tensor:
        return pickle.loads(message)


@dataclass
class Broadcast(Transport):
    """One learner rank broadcasts to `size - 1` workers, by NCCL between GPUs and by gloo between CPUs.

    Its process group stands apart from the default one, which belongs to DeepSpeed at one end and to vLLM at the other.
    """

    name = "broadcast"
    address: str
    port: int
    size: int

    def open(self, rank: int, device: torch.device) -> None:
        # NCCL's start has no time limit of its own, so it gets a thread that can be left behind.
        opened: Future[None] = Future()
        threading.Thread(target=self._join, args=(rank, device, opened), daemon=True).start()
        opened.result(_PATIENCE.total_seconds())

    def _join(self, rank: int, device: torch.device, opened: Future[None]) -> None:
        try:
            # Left to itself, the store would listen on every interface.
            server = socket.create_server((self.address, self.port)).detach() if rank == 0 else None
            store = dist.TCPStore(self.address, self.port, self.size, rank == 0, _PATIENCE, master_listen_fd=server)
            if device.type == "cuda":
                # By default NCCL's watchdog ends a process whose peer has died. This group only raises.
                with patch_environment(TORCH_NCCL_ASYNC_ERROR_HANDLING="0"):
                    self._group: Any = dist.ProcessGroupNCCL(store, rank, self.size, dist.ProcessGroupNCCL.Options())
            else:
                self._group = dist.ProcessGroupGloo(store, rank, self.size, _PATIENCE)
            self._start(torch.zeros(1, device=device)).wait(_PATIENCE)
            opened.set_result(None)
        except Exception as error:
            opened.set_exception(error)

    def send(self, data: Tensor) -> Any:
        self._sending = self._start(data)
        return data.dtype, len(data)

    def finish_send(self) -> None:
        sending, self._sending = self._sending, None
        sending.wait(_PATIENCE)

    def receive(self, message: Any, device: torch.device) -> Tensor:
        dtype, length = message
        data = torch.empty(length, dtype=dtype, device=device)
        self._start(data).wait(_PATIENCE)
        return data

    def close(self) -> None:
        if group := vars(self).pop("_group", None):
            group.abort()

    def _start(self, data: Tensor) -> Any:
        return self._group.broadcast([data.view(torch.uint8)], dist.BroadcastOptions())


class Endpoint:
    """Learner ranks and rollout workers are endpoints, which hold open transports and can test a new one."""

    model: HybridModel

    @functools.cached_property
    def transports(self) -> dict[str, Transport]:
        return {ObjectStore.name: ObjectStore()}

    def open_transport(self, transport: Transport, rank: int) -> None:
        self.close_transport(transport.name)
        self.transports[transport.name] = transport
        transport.open(rank, self.model.device)

    def close_transport(self, name: str) -> None:
        self.transports.get(name, Transport()).close()

    def send_probe(self, name: str) -> Any:
        self._probe = _probe(self.model.device)  # The tensor has to outlive its IPC handle.
        return self.transports[name].send(self._probe)

    def finish_send(self, name: str) -> None:
        self.transports[name].finish_send()

    def check_probe(self, name: str, message: Any) -> None:
        if not torch.equal(self.transports[name].receive(message, self.model.device), _probe(self.model.device)):
            raise RuntimeError("a test tensor arrived with other values")


def _probe(device: torch.device) -> Tensor:
    return torch.arange(1 << 16, device=device)
