"""This queue runs one sandbox call for each core, across all threads and worker processes of a node.

Calls that shared a core would run out of time through no fault of the model's.
"""

import fcntl
import functools
import math
import os
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from tools.locks import lock_folder

_POLL_SECONDS = 0.005
_PATIENCE_SECONDS = 120  # After this wait a call goes ahead, so that a suspended job cannot block others for good.
_polling = threading.Lock()  # One thread of a process polls, so that the others leave the GIL to the decode loop.


@functools.cache
def usable_cores() -> list[int]:
    """List the cores of the affinity mask, which Slurm sets, up to a container's CPU quota."""
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else list(range(os.cpu_count() or 1))
    with suppress(OSError, ValueError):  # There is no cgroup v2, or the quota is "max".
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        return cores[: math.ceil(quota / period)]
    return cores


@contextmanager
def free_core() -> Iterator[None]:
    with ExitStack() as held:
        # Only the head of the queue looks for a core. Else a busy process would take back each one that it frees.
        with _polling, ExitStack() as head:
            cores, folder, deadline = usable_cores(), lock_folder(), time.monotonic() + _PATIENCE_SECONDS
            _take_any([folder / f"queue-{cores[0]}"], head, deadline)
            _take_any([folder / f"core-{core}" for core in cores], held, deadline)
        yield


def _take_any(locks: Sequence[Path], stack: ExitStack, deadline: float) -> None:
    while time.monotonic() < deadline:
        for lock in locks:
            with lock.open("a") as file, suppress(BlockingIOError):
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # A process that is killed frees its locks.
                descriptor = os.dup(file.fileno())
                stack.callback(os.close, descriptor)
                stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # A forked child may share the descriptor.
                return
        time.sleep(_POLL_SECONDS)
