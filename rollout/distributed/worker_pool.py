"""The driver's end of the rollout workers: episodes go out as jobs, and each comes back as soon as it ends."""

import itertools
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

from hybridlink.episode import Episode
from hybridlink.errors import RunStopped
from hybridlink.training.rl.prompts import RolloutRequest
from hybridlink.utils.console import log
from rollout.distributed.handles import Actor, ActorDied, Pending
from rollout.distributed.worker import Job, RolloutWorker

_SLICE_SECONDS = 0.1  # of generation in one call. New jobs and new weights get in between two calls
_CALLS_AHEAD = 2  # so that a worker never waits for the driver
_REPLACEMENTS = 3  # of a worker that finishes no episode in between, before the run gives up


@dataclass
class _Lane:
    """One worker's share of the work."""

    unfinished: dict[int, tuple[Job, Future[Episode]]] = field(default_factory=dict)
    unsent: list[Job] = field(default_factory=list)
    gate: threading.Lock = field(default_factory=threading.Lock)  # held by whoever gives the worker calls

    @property
    def load(self) -> int:
        return sum(_cost(job.request) for job, _ in self.unfinished.values())


class WorkerPool:
    """`replace(index)` puts a new worker, with the learner's weights, in the place of a dead one in `workers`."""

    def __init__(self, workers: list[Actor[RolloutWorker]], replace: Callable[[int], None]) -> None:
        self._workers, self._replace = workers, replace
        self._lanes = [_Lane() for _ in workers]
        self._changed = threading.Condition()  # guards the lanes' jobs
        self._keys = itertools.count()
        self._failure: BaseException | None = None
        for index in range(len(workers)):
            threading.Thread(target=self._serve, args=(index,), name=f"rollouts-{index}", daemon=True).start()

    def submit(self, requests: Sequence[RolloutRequest], temperature: float) -> list[list[Future[Episode]]]:
        """A group stays on one worker, which computes its prompt once. The longest go first, to the least busy."""
        groups = [[Future[Episode]() for _ in request.seeds] for request in requests]
        with self._changed:
            if self._failure:
                raise self._failure
            loads = [lane.load for lane in self._lanes]
            pairs = zip(requests, groups, strict=True)
            for request, futures in sorted(pairs, key=lambda pair: -len(pair[1]) * _cost(pair[0])):
                index = loads.index(min(loads))
                loads[index] += len(futures) * _cost(request)
                for seed, future in zip(request.seeds, futures, strict=True):
                    job = Job(next(self._keys), request, seed, temperature)
                    self._lanes[index].unfinished[job.key] = job, future
                    self._lanes[index].unsent.append(job)
            self._changed.notify_all()
        return groups

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Calls made in here reach the workers between two engine steps, and no step comes between them."""
        with ExitStack() as gates:
            for lane in self._lanes:
                gates.enter_context(lane.gate)
            yield

    def close(self) -> None:
        self._fail(RunStopped("the rollout workers were stopped"))

    def _serve(self, index: int) -> None:
        lane, deaths = self._lanes[index], 0
        try:
            while not self._failure:
                try:
                    if deaths:
                        self._replace(index)
                    for _ in self._stream(index):
                        deaths = 0
                except ActorDied:
                    if self._failure:
                        return
                    if (deaths := deaths + 1) > _REPLACEMENTS:
                        message = f"rollout worker {index} keeps dying; see Ray's logs, and check its memory"
                        raise RunStopped(message) from None
                    with self._changed:
                        lane.unsent = [job for job, _ in lane.unfinished.values()]
                    log.warning(
                        "Rollout worker %d died; its %d unfinished episodes start again.", index, len(lane.unsent)
                    )
        except BaseException as error:
            self._fail(error)

    def _stream(self, index: int) -> Iterator[None]:
        """Keep a worker busy until the pool is closed. Yields for each episode that it has delivered."""
        lane, calls = self._lanes[index], deque[Pending[list[tuple[int, Episode]]]]()
        while True:
            with self._changed:
                self._changed.wait_for(lambda: lane.unfinished or calls or self._failure)
                if self._failure:
                    return
            with lane.gate, self._changed:
                while lane.unfinished and len(calls) < _CALLS_AHEAD:
                    jobs, lane.unsent = lane.unsent, []
                    calls.append(self._workers[index].call(RolloutWorker.advance, jobs, _SLICE_SECONDS))
            for key, episode in calls.popleft().get() if calls else ():
                with self._changed:
                    if self._failure:
                        return
                    _, future = lane.unfinished.pop(key)
                future.set_result(episode)
                yield

    def _fail(self, error: BaseException) -> None:
        """Whoever waits for an episode, now or later, gets the first error."""
        with self._changed:
            self._failure = self._failure or error
            futures = [future for lane in self._lanes for _, future in lane.unfinished.values()]
            for lane in self._lanes:
                lane.unfinished.clear()
            self._changed.notify_all()
        for future in futures:
            future.set_exception(self._failure)


def _cost(request: RolloutRequest) -> int:
    """Of one episode, at most."""
    return len(request.problem.question) + request.rules.budget
