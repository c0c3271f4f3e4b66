"""The orchestrator hands prompts to the rollout workers, scores their episodes, and gives the learner its groups.

Groups reach the learner in the order of their prompts, however they finish. So a step trains on the same prompts at any
staleness, short episodes are not favoured, and the number of prompts taken is all that resuming needs.
"""

import asyncio
import concurrent.futures
import threading
import time
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from hybridlink.episode import Episode
from hybridlink.errors import RunStopped
from hybridlink.training.rl.prompts import PromptStream, RolloutRequest
from rewards.groups import Group, Scorer, Unscored, reward_failure
from rewards.terms import Reward
from rollout.event_loop import EventLoop

T = TypeVar("T")
# This starts requests at a temperature, and returns an awaitable episode for each seed of each request.
RollOut = Callable[[Sequence[RolloutRequest], float], Sequence[Sequence[Awaitable[Episode]]]]
_SCORER_THREADS = 4  # Each process of a reward function gets one more. They mostly wait for other processes.
_SIGNAL_SECONDS = 0.1  # A wait notices SIGTERM within this time.


@dataclass(frozen=True)
class Schedule:
    """These keys of the RL config decide which prompts are under way at each step."""

    steps: int
    prompts_per_step: int
    refill: int
    max_staleness: int
    temperature: float


@dataclass
class _Timing:
    started: float
    last_episode_ended: float = 0.0
    reward_seconds: float = 0.0


class Orchestrator:
    """Groups are generated and scored on a background event loop, which goes on while the learner updates.

    The public methods block, and raise `RunStopped` once `stop` is set.
    """

    def __init__(
        self, schedule: Schedule, prompts: PromptStream, roll_out: RollOut, scorer: Scorer, stop: threading.Event
    ) -> None:
        self._schedule, self._prompts, self._roll_out, self._scorer = schedule, prompts, roll_out, scorer
        self._stop, self._loop = stop, EventLoop("orchestrator")
        threads = _SCORER_THREADS + sum(function.processes for function in scorer.config.functions)
        self._threads = concurrent.futures.ThreadPoolExecutor(threads, "reward")
        self._pending: deque[asyncio.Task[tuple[Group, _Timing]]] = deque()

    @property
    def prompts_taken(self) -> int:
        """Count the prompts that steps have trained on. A resumed run draws the pending ones again."""
        return self._prompts.drawn - len(self._pending)

    def take_step(self, step: int) -> tuple[list[Group], dict[str, float]]:
        """Return a step's groups and their timings. The workers must have the weights of `step - 1`."""
        return self._wait(self._take_step(step))

    def evaluate(self, requests: Sequence[RolloutRequest]) -> list[Group]:
        """Roll out held-out problems greedily, and score them as in training."""

        async def groups() -> list[Group]:
            return [group for group, _ in await asyncio.gather(*self._start(requests, temperature=0))]

        return self._wait(groups())

    def close(self) -> None:
        async def cancel_all() -> None:
            tasks = {*asyncio.all_tasks(), *self._pending} - {asyncio.current_task()}
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

        self._loop.run(cancel_all())
        self._threads.shutdown(wait=False, cancel_futures=True)

    async def _take_step(self, step: int) -> tuple[list[Group], dict[str, float]]:
        """The prompts of the next `max_staleness` steps start too, which bounds the age of their weights.

        With `refill` (dynamic sampling), further prompts stand in for the groups whose rewards are all equal.
        """
        schedule = self._schedule
        ahead = schedule.prompts_per_step * min(schedule.max_staleness, schedule.steps - step)
        groups: list[Group] = []
        timings: list[_Timing] = []
        for _ in range(1 + schedule.refill):
            wanted = schedule.prompts_per_step - sum(group.has_advantage for group in groups)
            if requests := self._prompts.draw(max(0, wanted + ahead - len(self._pending))):
                self._pending += self._start(requests, schedule.temperature)
            for _ in range(wanted):
                group, timing = await self._pending.popleft()
                groups.append(group)
                timings.append(timing)
        return groups, {
            "rollout_seconds": max(timing.last_episode_ended for timing in timings) - timings[0].started,
            "reward_seconds": sum(timing.reward_seconds for timing in timings),
        }

    def _start(
        self, requests: Sequence[RolloutRequest], temperature: float
    ) -> list[asyncio.Task[tuple[Group, _Timing]]]:
        started, requests = time.monotonic(), [self._scorer.prepared(own, self._schedule.steps) for own in requests]
        pairs = zip(requests, self._roll_out(requests, temperature), strict=True)
        return [asyncio.create_task(self._group(request, episodes, _Timing(started))) for request, episodes in pairs]

    async def _group(
        self, request: RolloutRequest, episodes: Sequence[Awaitable[Episode]], timing: _Timing
    ) -> tuple[Group, _Timing]:
        scored = await asyncio.gather(*(self._score(request, episode, timing) for episode in episodes))
        return self._scorer.group(request, scored), timing

    async def _score(
        self, request: RolloutRequest, pending: Awaitable[Episode], timing: _Timing
    ) -> tuple[Episode, Reward | Unscored]:
        """Score an episode on a thread as soon as it ends, while the rest of its group is still being generated."""
        episode, deadline = await pending, self._scorer.config.deadline
        timing.last_episode_ended = time.monotonic()

        def score() -> tuple[Reward | Unscored, float]:
            started = time.monotonic()
            return self._scorer.score(request, episode), time.monotonic() - started

        try:
            async with asyncio.timeout(deadline) as limit:
                outcome, seconds = await asyncio.wrap_future(self._threads.submit(score))
        except TimeoutError:
            if not limit.expired():
                raise
            return episode, reward_failure(f"it was not ready within reward.deadline, {deadline:g} s")
        timing.reward_seconds += seconds
        return episode, outcome

    def _wait(self, coroutine: Coroutine[Any, Any, T]) -> T:
        if self._stop.is_set():
            coroutine.close()
            raise RunStopped("stopped on request")
        future = self._loop.submit(coroutine)
        while not (future.done() or self._stop.is_set()):
            concurrent.futures.wait([future], _SIGNAL_SECONDS)
        if self._stop.is_set():
            future.cancel()
            raise RunStopped("stopped on request")
        return future.result()
