"""A group is the episodes of one prompt. The scorer gives them their rewards and their advantages."""

import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from hybridlink import markup
from hybridlink.episode import Episode, Observation
from hybridlink.errors import RunStopped
from hybridlink.model.messages import to_messages
from hybridlink.training.rl.losses import PolicyLoss, Sample
from hybridlink.training.rl.prompts import RolloutRequest
from hybridlink.training.rl.reward_config import RewardConfig
from hybridlink.utils.console import log
from rewards.plugins import environment_functions
from rewards.scorers.registry import score
from rewards.terms import Reward, reward, with_cost, with_functions
from tools.base import ToolUnavailable
from tools.plugins.hosted import HostedFunction

_FATAL = (RunStopped, ToolUnavailable, OSError, MemoryError)  # These are faults of the machine, not of an episode.


@dataclass(frozen=True)
class Unscored:
    """An `Unscored` says why an episode has no reward."""

    metric: str  # The metric of this name counts such episodes.
    cause: str


@dataclass(frozen=True)
class Group:
    request: RolloutRequest
    episodes: list[Episode]
    rewards: list[Reward | None]
    unscored: list[Unscored]  # Each None among the rewards has an entry here.
    samples: list[Sample]  # These episodes train, each with its advantage over the others.

    @property
    def scored(self) -> bool:
        return any(self.rewards)

    @property
    def has_advantage(self) -> bool:
        return any(sample.advantage for sample in self.samples)

    def records(self, episodes: Sequence[Episode]) -> list[dict[str, Any]]:
        """Describe the group for `samples.jsonl`. `episodes` are its own, whose thoughts may have been read."""
        return [
            self.request.problem.record_with(episode)
            | {"messages": to_messages(episode), "reward": earned and earned.total}
            | (_function_results(earned) if earned and earned.own else {})
            | ({"thoughts": episode.thoughts} if any(episode.thoughts) else {})
            for episode, earned in zip(episodes, self.rewards, strict=True)
        ]


def _function_results(earned: Reward) -> dict[str, Any]:
    logged = {column: value for result in earned.own.values() for column, value in result.columns.items()}
    rewards = {name: result.reward for name, result in earned.own.items()}
    return {"reward_functions": rewards} | ({"logged": logged} if logged else {})


@dataclass(frozen=True)
class Scorer:
    config: RewardConfig
    functions: Sequence[HostedFunction]  # These are `config.functions`, loaded.
    loss: PolicyLoss

    def prepared(self, request: RolloutRequest, max_steps: int) -> RolloutRequest:
        """Name, in the request, the reward functions that its worker must run beside the environment's instance."""
        functions = environment_functions(self.functions, request.problem.row)
        return replace(request, environment_functions=functions, max_steps=max_steps)

    def score(self, request: RolloutRequest, episode: Episode) -> Reward | Unscored:
        """Compute one episode's reward. This may block, and several threads may call it at once."""
        if episode.failure:
            return Unscored("environment_failures", f"the environment failed in {episode.failure}")
        for result in episode.of_type(Observation):
            if result.status == "failed":
                return Unscored("tool_failures", f"the {result.tool} tool failed: {markup.unwrap_result(result.text)}")
        if episode.end in ("invalid:observation_overflow", "invalid:prompt_overflow"):
            return Unscored("overflows", "a prompt or a tool's result did not fit in rules.max_context")
        try:
            earned = reward(episode, request.problem, request.scorer, self.config)
            if self.functions:
                earned = with_functions(
                    earned, episode, request.problem, request.scorer, self.config, self.functions, request.max_steps
                )
        except _FATAL:
            raise
        except Exception as error:
            return reward_failure(str(error))
        return earned if math.isfinite(earned.total) else reward_failure(f"its terms add up to {earned.total}")

    def group(self, request: RolloutRequest, scored: Sequence[tuple[Episode, Reward | Unscored]]) -> Group:
        """Add the cost bonus, and turn rewards into advantages. An episode without a reward does not train."""
        episodes = [episode for episode, _ in scored]
        rewards = [outcome if isinstance(outcome, Reward) else None for _, outcome in scored]
        if self.config.cost:
            rewards = with_cost(rewards, episodes, self.config.cost)
        totals = [earned.total for earned in rewards if earned]
        samples = self.loss.samples([*itertools.compress(episodes, rewards)], totals, request.rules) if totals else []
        unscored = [outcome for _, outcome in scored if isinstance(outcome, Unscored)]
        return Group(request, episodes, rewards, unscored, samples)


def check_scorers(scorers: Iterable[str]) -> None:
    """Try Math-Verify, which runs in a process of its own, before any model is loaded."""
    if "math" in scorers and score("\\sqrt{4}", ["2"], "math") != 1:
        raise RunStopped("Math-Verify does not find that \\sqrt{4} equals 2, so it would score right answers as wrong")


@functools.lru_cache(256)
def reward_failure(reason: str) -> Unscored:
    """Each reason is logged once, because a broken reward fails on every episode in the same way."""
    log.warning("The reward failed: %s", reason)
    return Unscored("reward_failures", f"the reward failed: {reason}")
