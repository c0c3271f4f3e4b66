"""One model on several Ray workers, behind the interface of a single `Worker`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import ray

from eval.runner.options import EvalOptions
from eval.tasks.task import Task
from hybridlink.episode import Episode
from hybridlink.errors import InputError
from rollout.distributed.placement import PlacementPlan, Reservation, ray_session

_AHEAD = 4  # calls queued at each worker, so that it never waits for the driver


@contextmanager
def start_shards(folder: Path, options: EvalOptions, with_tools: bool) -> Iterator["Shards"]:
    count, width = options.workers or 1, options.devices_per_worker
    with ray_session(options.ray_address, lost="a worker or its node was lost; with --out, the same command resumes"):
        gpus = 0 if options.device == "cpu" else int(ray.cluster_resources().get("GPU", 0))
        if 0 < gpus < count * width:
            raise InputError(f"--workers {count} needs {count * width} GPUs; Ray has {gpus}")
        reservation = Reservation(PlacementPlan([width] * count, [], list(range(count))), on_gpus=gpus > 0)
        try:
            sites = reservation.sites
            workers = [reservation.spawn(site, site.gpus, "eval.runner.worker:Worker", {}) for site in sites]
            copies = {node: site.receive(folder, "model") for node, site in {one.node: one for one in sites}.items()}
            pairs = zip(workers, sites, strict=True)
            ray.get([worker.start.remote(copies[site.node], options, with_tools) for worker, site in pairs])
            yield Shards(workers)
        finally:
            reservation.release()


class Shards:
    def __init__(self, workers: list[Any]) -> None:
        self._workers = workers

    def describe(self, method: str, task: Task) -> dict[str, Any]:
        return ray.get(self._workers[0].call.remote("describe", method, replace(task, problems=[])))

    def attempt(self, method: str, task: Task, seeds: Sequence[int]) -> Iterator[tuple[int, Episode]]:
        """Episodes are dealt out in turn, so that every worker gets its part of the hard ones."""
        count = len(self._workers)
        shares = [(replace(task, problems=task.problems[rank::count]), seeds[rank::count]) for rank in range(count)]
        ray.get([one.call.remote("begin", method, *share) for one, share in zip(self._workers, shares, strict=True)])
        pending = {self._ask(rank): rank for rank in range(count) for _ in range(_AHEAD)}
        while pending:
            (ready,), _ = ray.wait(list(pending))
            rank = pending.pop(ready)
            if finished := ray.get(ready):
                pending[self._ask(rank)] = rank
                yield finished[0] * count + rank, finished[1]

    def _ask(self, rank: int) -> Any:
        return self._workers[rank].call.remote("next_episode")
