"""The queue between the rollout workers and the learner.

Groups leave it in the order of their prompts, not of their ends. So a step trains on the same prompts at any
staleness, short episodes are not favoured, and the number of prompts taken is all that resuming needs.
"""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future

from hybridlink.episode import Episode
from hybridlink.training.rl.config import RLConfig
from hybridlink.training.rl.prompts import PromptStream, RolloutRequest
from rewards.groups import Group
from rewards.pool import PendingGroup, RewardPool, check_stop, wait_for

RollOut = Callable[[Sequence[RolloutRequest], float], list[list[Future[Episode]]]]


class GroupQueue:
    """Any wait ends in `RunStopped` once `stop` is set."""

    def __init__(
        self, config: RLConfig, prompts: PromptStream, roll_out: RollOut, rewards: RewardPool, stop: threading.Event
    ) -> None:
        self._config, self._prompts, self._roll_out = config, prompts, roll_out
        self._rewards, self._stop = rewards, stop
        self._pending: deque[PendingGroup] = deque()

    @property
    def taken(self) -> int:
        """The prompts that steps have had. Those that are still in the queue would be drawn again on resuming."""
        return self._prompts.drawn - len(self._pending)

    def take_step(self, step: int) -> tuple[list[Group], dict[str, float]]:
        """A step's groups, and the time that they took. Call it when the workers have the weights of `step - 1`.

        The prompts of the next `staleness` steps start too, which bounds how old their weights can be when they train.
        With `refill` (dynamic sampling), further prompts stand in for the groups whose rewards are all equal.
        """
        config, size = self._config, self._config.prompts_per_step
        ahead = size * min(config.rollout.staleness, config.steps - step)
        taken: list[PendingGroup] = []
        groups: list[Group] = []
        for _ in range(1 + config.refill):
            wanted = size - sum(group.has_advantage for group in groups)
            self._fill(wanted + ahead)
            for _ in range(wanted):
                taken.append(self._pending.popleft())
                groups.append(self._rewards.collect(taken[-1], self._stop))
        return groups, {
            "rollout_seconds": max(one.ended for one in taken) - taken[0].started,
            "reward_seconds": sum(one.reward_seconds for one in taken),
        }

    def before_sync(self) -> None:
        """With `overlap` no episode spans two sets of weights, so this waits for those under way."""
        check_stop(self._stop)
        for group in self._pending if self._config.rollout.overlap else ():
            for part in group.parts:
                wait_for(part.episode, self._stop)

    def _fill(self, length: int) -> None:
        check_stop(self._stop)
        if requests := self._prompts.draw(max(0, length - len(self._pending))):
            episodes = self._roll_out(requests, self._config.temperature)
            self._pending += map(self._rewards.submit, requests, episodes)
