"""The worker pool spreads groups over the rollout workers, and replaces workers that die."""

import asyncio
from collections.abc import Callable, Sequence

from hybridlink.episode import Episode
from hybridlink.errors import RunStopped
from hybridlink.training.rl.prompts import RolloutRequest
from hybridlink.utils.console import log
from rollout.distributed.handles import Actor, ActorDied
from rollout.distributed.worker import Job, RolloutWorker

_REPLACEMENTS = 3  # The run gives up on a worker that finishes no episode between so many replacements.


class WorkerPool:
    """`replace(index)` puts a new worker, with the learner's weights, in the place of a dead one in `workers`."""

    def __init__(self, workers: list[Actor[RolloutWorker]], replace: Callable[[int], None]) -> None:
        self._workers, self._replace = workers, replace
        self._loads, self._deaths = [0] * len(workers), [0] * len(workers)
        self._replacing = [asyncio.Lock() for _ in workers]
        self._tasks: set[asyncio.Task[None]] = set()  # The event loop keeps only weak references to tasks.

    def roll_out(self, requests: Sequence[RolloutRequest], temperature: float) -> list[list[asyncio.Future[Episode]]]:
        """Start the requests from the running event loop, longest first, each on the least busy worker.

        A group stays on one worker, which computes its prompt once.
        """
        loop = asyncio.get_running_loop()
        groups = [[loop.create_future() for _ in request.seeds] for request in requests]
        shares: dict[int, dict[asyncio.Future[Episode], Job]] = {}
        pairs = zip(requests, groups, strict=True)
        for request, futures in sorted(pairs, key=lambda pair: -len(pair[1]) * _cost(pair[0])):
            index = self._loads.index(min(self._loads))
            self._loads[index] += len(futures) * _cost(request)
            jobs = (Job(request, seed, temperature) for seed in request.seeds)
            shares.setdefault(index, {}).update(zip(futures, jobs, strict=True))
        for index, share in shares.items():
            self._tasks.add(task := asyncio.create_task(self._run(index, share)))
            task.add_done_callback(self._tasks.discard)
        return groups

    async def _run(self, index: int, unfinished: dict[asyncio.Future[Episode], Job]) -> None:
        """Stream one worker's share. If the worker dies, its unfinished episodes start again with the same seeds."""
        try:
            while unfinished:
                async with self._replacing[index]:  # A new worker gets no job before it has the weights.
                    worker, futures = self._workers[index], [*unfinished]
                try:
                    async for finished in worker.stream(RolloutWorker.stream, [*unfinished.values()]):
                        self._deaths[index] = 0
                        for number, episode in finished:
                            self._loads[index] -= _cost(unfinished.pop(futures[number]).request)
                            if not futures[number].cancelled():
                                futures[number].set_result(episode)
                except ActorDied:
                    await self._revive(index, worker)
        except Exception as error:
            for future in unfinished:
                if not future.cancelled():
                    future.set_exception(error)

    async def _revive(self, index: int, dead: Actor[RolloutWorker]) -> None:
        async with self._replacing[index]:
            while self._workers[index] is dead:  # Another step's share may have replaced it already.
                self._deaths[index] += 1
                if self._deaths[index] > _REPLACEMENTS:
                    raise RunStopped(f"rollout worker {index} keeps dying; see Ray's logs, and check its memory")
                log.warning("Rollout worker %d died; its unfinished episodes start again.", index)
                try:
                    await asyncio.to_thread(self._replace, index)
                except ActorDied:
                    dead = self._workers[index]


def _cost(request: RolloutRequest) -> int:
    """Estimate the most positions that one episode of the request can take."""
    return len(request.problem.question) + request.rules.budget
