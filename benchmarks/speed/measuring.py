"""These functions time the sides of a comparison in turn, and measure the limits of this machine."""

import ctypes
import gc
import os
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from statistics import median

import psutil
import torch

from hybridlink.utils.console import log


@dataclass(frozen=True)
class Work:
    """A side reports this work. The sides of a comparison must agree on `passes`."""

    passes: int  # This counts the tokens and latent steps generated, or the tokens trained on.
    gflop: float | None = None  # Only products with weight matrices count.
    gigabytes: float | None = None  # Only reads of weights count.
    waited: float = 0  # The side did nothing but wait for tools for this many seconds.
    seconds: float | None = None  # A side times itself to leave out its set-up.
    tokens: list[list[int]] | None = None


@dataclass
class Side:
    seconds: list[float] = field(default_factory=list)
    waited: list[float] = field(default_factory=list)
    cpu_seconds: list[float] = field(default_factory=list)  # These include the set-up, and child processes.
    peak_mib: float = 0  # This is above what the process held when the side began.
    passes: int = 0
    gflop: float | None = None
    gigabytes: float | None = None
    same_tokens: float | None = None  # This share of the rows equals the first side's.


def compare(sides: Mapping[str, Callable[[], Work]], repeats: int, same_work: bool = True) -> dict[str, Side]:
    """Each repeat runs every side, in an order that flips, so that a drift of the machine favours none."""
    results = {name: Side() for name in sides}
    works: dict[str, Work] = {}
    for repeat in range(repeats):
        for name in reversed([*sides]) if repeat % 2 else sides:
            used = sum(os.times()[:4])
            works[name], seconds, peak = _measure(sides[name])
            work, side = works[name], results[name]
            side.seconds.append(work.seconds or seconds)
            side.waited.append(work.waited)
            side.cpu_seconds.append(sum(os.times()[:4]) - used)
            side.peak_mib = max(side.peak_mib, peak / 2**20)
            side.passes, side.gflop, side.gigabytes = work.passes, work.gflop, work.gigabytes
            log.info("  %s: %.2f s (%.2f s of processor time)", name, side.seconds[-1], side.cpu_seconds[-1])
    if same_work and len({side.passes for side in results.values()}) > 1:
        raise RuntimeError(f"the sides did different work: { {name: side.passes for name, side in results.items()} }")
    first = works[next(iter(sides))].tokens
    for name, work in works.items():
        if first and work.tokens:
            results[name].same_tokens = sum(a == b for a, b in zip(first, work.tokens, strict=True)) / len(first)
    return results


def _measure(run: Callable[[], Work]) -> tuple[Work, float, int]:
    gc.collect()
    getattr(ctypes.CDLL(None), "malloc_trim", int)(0)  # This side must not grow into the last one's memory.
    held = torch.cuda.memory_allocated if torch.cuda.is_available() else _own_memory
    readings, done = [held()], threading.Event()

    def watch() -> None:
        while not done.wait(0.05):
            readings.append(held())

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        start = now()
        work = run()
        seconds = now() - start
    finally:
        done.set()
        watcher.join()
    return work, seconds, max(readings) - readings[0]


def _own_memory() -> int:
    """Leave out mapped files, such as the weights, which become resident only as they are first read."""
    memory = psutil.Process().memory_info()
    return memory.rss - memory.shared


def now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def limits(device: torch.device, dtype: torch.dtype) -> dict[str, float]:
    """Return the best rates that torch reaches here: on a large square product, and in reading a gibibyte."""
    size = 1536 if device.type == "cpu" else 8192
    square = torch.randn(size, size, device=device, dtype=dtype)
    block = torch.ones(2**30 // dtype.itemsize, device=device, dtype=dtype)

    def fastest(run: Callable[[], object]) -> float:
        times = []
        for _ in range(8):
            start = now()
            run()
            times.append(now() - start)
        return min(times)

    with torch.inference_mode():
        return {
            "gflops": 2 * size**3 / 1e9 / fastest(lambda: square @ square),
            "gigabytes_per_second": 2**30 / 1e9 / fastest(block.sum),
        }


def spread(values: list[float]) -> dict[str, float]:
    return {"median": median(values), "low": min(values), "high": max(values)}
