"""A node agent reads and writes the disk of a node that shares none with the driver."""

import secrets
import shutil
import socket
import tempfile
from dataclasses import dataclass
from pathlib import Path

import ray

from rollout.distributed.handles import Actor
from tools.sandbox.cores import usable_cores

_CHUNK = 64 << 20

Listing = dict[str, tuple[int, int]]  # Each relative path has its size and its time of change.


@dataclass(frozen=True)
class Place:
    """This says where in the cluster a bundle is."""

    node: str
    address: str
    gpus: list[str]
    cores: int
    scratch: Path


class NodeAgent:
    """An agent holds one bundle's GPUs for the processes placed beside it. The driver uses one for its own disk."""

    def listing(self, folder: Path) -> Listing:
        files = (path for path in sorted(folder.rglob("*")) if path.is_file())
        return {str(path.relative_to(folder)): (path.stat().st_size, path.stat().st_mtime_ns) for path in files}

    def exists(self, path: Path) -> bool:
        return path.exists()

    def read(self, path: Path, offset: int) -> bytes:
        with path.open("rb") as file:
            file.seek(offset)
            return file.read(_CHUNK)

    def write(self, path: Path, offset: int, data: bytes) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab" if offset else "wb") as file:
            file.write(data)

    def remove(self, folder: Path) -> None:
        shutil.rmtree(folder, ignore_errors=True)

    def describe(self) -> Place:
        node, gpus = ray.get_runtime_context().get_node_id(), [str(gpu) for gpu in ray.get_gpu_ids()]
        scratch = Path(tempfile.mkdtemp(prefix="hybridlink-"))
        return Place(node, ray.util.get_node_ip_address(), gpus, len(usable_cores()), scratch)

    def free_port(self) -> int:
        with socket.socket() as probe:
            probe.bind((ray.util.get_node_ip_address(), 0))
            return probe.getsockname()[1]


@dataclass(frozen=True)
class Bundle:
    """This is the driver's view of a reserved bundle."""

    index: int
    agent: Actor[NodeAgent]
    place: Place

    def free_port(self) -> int:
        return self.agent.call(NodeAgent.free_port).get()

    def receive(self, folder: Path, name: str) -> Path:
        """Return a path at which this node can read the driver's `folder`, copying it if need be."""
        folder, copy = folder.absolute(), self.place.scratch / name
        files = NodeAgent().listing(folder)
        if self.agent.call(NodeAgent.listing, folder).get() == files:
            return folder
        for file, (size, _) in files.items():
            for offset in range(0, max(size, 1), _CHUNK):
                self.agent.call(NodeAgent.write, copy / file, offset, NodeAgent().read(folder / file, offset)).get()
        return copy

    def shares(self, folder: Path) -> bool:
        """Tell whether what this node writes to `folder` lands in the driver's."""
        marker = folder.absolute() / f".{secrets.token_hex(8)}"
        marker.touch()
        try:
            return self.agent.call(NodeAgent.exists, marker).get()
        finally:
            marker.unlink()

    def fetch(self, source: Path, target: Path) -> None:
        """Move the files of this node's `source` into the driver's `target`."""
        for file, (size, _) in self.agent.call(NodeAgent.listing, source).get().items():
            for offset in range(0, max(size, 1), _CHUNK):
                NodeAgent().write(target / file, offset, self.agent.call(NodeAgent.read, source / file, offset).get())
        self.agent.call(NodeAgent.remove, source).get()
