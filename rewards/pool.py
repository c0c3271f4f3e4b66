"""Rewards in threads beside the rollouts: each episode is scored as soon as it ends."""

import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from typing import Any

from hybridlink.episode import Episode
from hybridlink.errors import RunStopped
from hybridlink.training.rl.losses import PolicyLoss
from hybridlink.training.rl.prompts import RolloutRequest
from hybridlink.training.rl.reward_config import RewardConfig
from rewards.groups import Group, Unscored, make_group, reward_failure, score_episode
from rewards.terms import Reward
from tools.plugins.hosted import HostedFunction

_SCORER_THREADS = 4  # beside one for each process of a reward function. They mostly wait for other processes
_POLL_SECONDS = 0.1


def check_stop(stop: threading.Event) -> None:
    if stop.is_set():
        raise RunStopped("stopped on request")


def wait_for(future: Future[Any], stop: threading.Event, until: float = float("inf")) -> bool:
    """Whether `future` was done before the time `until`. Raises as soon as `stop` is set."""
    while True:
        check_stop(stop)
        if future.done() or time.monotonic() >= until:
            return future.done()
        wait([future], min(_POLL_SECONDS, until - time.monotonic()))


@dataclass
class _Scoring:
    """One episode on its way to a reward."""

    episode: Future[Episode]
    queued: Future[Future[Reward | Unscored]] = field(default_factory=Future)  # set once the episode has ended
    ended: float = 0.0
    seconds: float = 0.0  # that its reward took


@dataclass(frozen=True)
class PendingGroup:
    request: RolloutRequest
    parts: list[_Scoring]
    started: float = field(default_factory=time.monotonic)

    @property
    def ended(self) -> float:
        """When its last episode did."""
        return max(part.ended for part in self.parts)

    @property
    def reward_seconds(self) -> float:
        return sum(part.seconds for part in self.parts)


class RewardPool:
    def __init__(self, config: RewardConfig, functions: Sequence[HostedFunction], loss: PolicyLoss) -> None:
        self._config, self._functions, self._loss = config, functions, loss
        self._deadline = config.deadline or float("inf")
        self._threads = ThreadPoolExecutor(_SCORER_THREADS + sum(one.processes for one in config.functions), "reward")

    def submit(self, request: RolloutRequest, episodes: Sequence[Future[Episode]]) -> PendingGroup:
        return PendingGroup(request, [self._when_ended(request, episode) for episode in episodes])

    def collect(self, pending: PendingGroup, stop: threading.Event) -> Group:
        """Wait for a group. Raises what stopped its worker, or its scorer."""
        outcomes = []
        for part in pending.parts:
            wait_for(part.queued, stop)
            scoring = part.queued.result()
            in_time = wait_for(scoring, stop, part.ended + self._deadline)
            outcomes.append(scoring.result() if in_time else self._too_late())
        episodes = [part.episode.result() for part in pending.parts]
        return make_group(pending.request, episodes, outcomes, self._config, self._loss)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _when_ended(self, request: RolloutRequest, episode: Future[Episode]) -> _Scoring:
        part = _Scoring(episode)

        def queue(_: object) -> None:
            part.ended = time.monotonic()
            try:
                part.queued.set_result(self._threads.submit(self._score, request, episode.result(), part))
            except Exception as error:
                part.queued.set_exception(error)

        episode.add_done_callback(queue)
        return part

    def _score(self, request: RolloutRequest, episode: Episode, part: _Scoring) -> Reward | Unscored:
        started = time.monotonic()
        if started - part.ended >= self._deadline:
            return self._too_late()
        outcome = score_episode(request, episode, self._config, self._functions)
        part.seconds = time.monotonic() - started
        return outcome if time.monotonic() - part.ended < self._deadline else self._too_late()

    def _too_late(self) -> Unscored:
        return reward_failure(f"it was not ready within reward.deadline, {self._deadline:g} s")
