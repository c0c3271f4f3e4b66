"""What Ray's processes start with. It imports nothing else of ours: devices and the import path are set up first."""

import importlib
import os
import shutil
import socket
import sys
import tempfile
from pathlib import Path
from typing import Any

import ray

Listing = dict[str, tuple[int, int]]  # relative path -> size, time of change


def listing(folder: Path) -> Listing:
    files = (path for path in sorted(folder.rglob("*")) if path.is_file())
    return {str(path.relative_to(folder)): (path.stat().st_size, path.stat().st_mtime_ns) for path in files}


def read_chunk(path: Path, offset: int, size: int) -> bytes:
    with path.open("rb") as file:
        file.seek(offset)
        return file.read(size)


def write_chunk(path: Path, offset: int, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab" if offset else "wb") as file:
        file.write(data)


class NodeAgent:
    """Holds one bundle's GPUs for the processes placed beside it, and is the way to its node's disk."""

    def __init__(self) -> None:
        self._scratch = Path(tempfile.mkdtemp(prefix="hybridlink-"))

    def describe(self) -> tuple[str, str, list[str], int, Path]:
        """Node id, address, GPUs, cores, scratch folder."""
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        node = ray.get_runtime_context().get_node_id()
        return node, ray.util.get_node_ip_address(), [str(gpu) for gpu in ray.get_gpu_ids()], cores, self._scratch

    def free_port(self) -> int:
        with socket.socket() as probe:
            probe.bind((ray.util.get_node_ip_address(), 0))
            return probe.getsockname()[1]

    def listing(self, folder: Path) -> Listing:
        return listing(folder)

    def exists(self, path: Path) -> bool:
        return path.exists()

    def read(self, path: Path, offset: int, size: int) -> bytes:
        return read_chunk(path, offset, size)

    def write(self, path: Path, offset: int, data: bytes) -> None:
        write_chunk(path, offset, data)

    def remove(self, folder: Path) -> None:
        shutil.rmtree(folder, ignore_errors=True)


class Process:
    """Holds a learner rank or a rollout worker."""

    def prepare(self, environment: dict[str, str], target: str) -> None:
        os.environ.update(environment)
        root = Path(importlib.import_module("hybridlink").__path__[0]).parent
        sys.path.insert(0, str(root))  # Ray adds the user's folder, which may have a tools.py
        self._module, self._class = target.split(":")
        importlib.import_module(self._module)

    def start(self, *arguments: Any) -> None:
        self._held = getattr(importlib.import_module(self._module), self._class)(*arguments)

    def call(self, method: str, *arguments: Any) -> Any:
        return getattr(self._held, method)(*arguments)
