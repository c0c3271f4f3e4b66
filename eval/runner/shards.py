"""`Shards` runs one model on several Ray workers, behind the interface of a single `Worker`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from eval.runner.options import EvalOptions
from eval.runner.worker import Worker
from eval.tasks.task import Task
from hybridlink.episode import Episode
from rollout.distributed.handles import Actor, first_done, gather
from rollout.distributed.replicas import replicas

_AHEAD = 4  # This many calls are queued at each worker, so that it never waits for the driver.


@contextmanager
def start_shards(folder: Path, options: EvalOptions, with_tools: bool) -> Iterator["Shards"]:
    with replicas(
        Worker,
        folder,
        options.workers or 1,
        options.vllm.tensor_parallel,
        on_cpu=options.device == "cpu",
        address=options.ray_address,
        lost="a worker or its node was lost; with --out, the same command resumes",
    ) as placed:
        gather(worker.start(Worker, copy, options, with_tools) for worker, copy in placed)
        yield Shards([worker for worker, _ in placed])


class Shards:
    def __init__(self, workers: list[Actor[Worker]]) -> None:
        self._workers = workers

    def describe(self, method: str, task: Task) -> dict[str, Any]:
        return self._workers[0].call(Worker.describe, method, replace(task, problems=[])).get()

    def attempt(
        self, method: str, task: Task, seeds: Sequence[int], confidence: float | None = None, timed: bool = False
    ) -> Iterator[tuple[int, Episode]]:
        """Episodes are dealt out in turn, so that every worker gets its part of the hard ones."""
        workers, count = self._workers, len(self._workers)
        gather(
            worker.call(
                Worker.begin,
                method,
                replace(task, problems=task.problems[rank::count]),
                seeds[rank::count],
                confidence,
                timed,
            )
            for rank, worker in enumerate(workers)
        )
        pending = {workers[rank].call(Worker.next_episode): rank for rank in range(count) for _ in range(_AHEAD)}
        while pending:
            ready = first_done(pending)
            rank = pending.pop(ready)
            if finished := ready.get():
                pending[workers[rank].call(Worker.next_episode)] = rank
                yield finished[0] * count + rank, finished[1]
