"""From a group's episodes to its advantages, and from a step's groups to its metrics."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from hybridlink.episode import Episode, Observation
from hybridlink.training.rl.grpo import Sample, advantages
from hybridlink.training.rl.prompts import RolloutRequest
from hybridlink.training.rl.reward_config import RewardConfig
from hybridlink.utils.console import log
from rewards.terms import Reward, reward, with_cost, with_functions
from tools.plugins.hosted import HostedFunction


@dataclass(frozen=True)
class Group:
    assignment: RolloutRequest
    episodes: list[Episode]
    rewards: list[Reward | None]  # None: the episode cannot be judged, through no fault of the policy's

    @property
    def judged(self) -> bool:
        return any(self.rewards)

    @property
    def has_advantage(self) -> bool:
        return any(sample.advantage for sample in self.samples())

    def samples(self) -> list[Sample]:
        """The episodes that could be judged, each measured against the others of them."""
        episodes = itertools.compress(self.episodes, self.rewards)
        totals = [one.total for one in self.rewards if one]
        return [Sample(*pair) for pair in zip(episodes, advantages(totals), strict=True)]

    def records(self) -> list[dict[str, Any]]:
        problem = self.assignment.problem.record()
        pairs = zip(self.episodes, self.rewards, strict=True)
        return [episode.record() | problem | {"reward": one and one.total} for episode, one in pairs]


def score_group(
    assignment: RolloutRequest, episodes: list[Episode], config: RewardConfig, functions: Sequence[HostedFunction] = ()
) -> Group:
    rewards = [_try_reward(assignment, episode, config, functions) for episode in episodes]
    return Group(assignment, episodes, with_cost(rewards, episodes, config.cost) if config.cost else rewards)


def _try_reward(
    assignment: RolloutRequest, episode: Episode, config: RewardConfig, functions: Sequence[HostedFunction]
) -> Reward | None:
    if _overflowed(episode) or _tool_failed(episode):
        return None
    try:
        result = reward(episode, assignment.problem, assignment.scorer, config)
        if config.functions:
            result = with_functions(result, episode, assignment.problem, config, functions)
    except Exception as error:
        log.warning("The reward failed on problem %s: %s", assignment.problem.id, error)
        return None
    return result if math.isfinite(result.total) else None


def _overflowed(episode: Episode) -> bool:
    return episode.end in ("invalid:observation_overflow", "invalid:prompt_overflow")


def _tool_failed(episode: Episode) -> bool:
    return any(result.status == "failed" for result in episode.of_type(Observation))


def step_metrics(groups: Sequence[Group]) -> dict[str, float]:
    episodes = [episode for group in groups for episode in group.episodes]
    rewards = [one for group in groups for one in group.rewards if one]
    metrics: dict[str, float] = {}
    if rewards:
        metrics["reward"] = fmean(one.total for one in rewards)
        metrics["accuracy"] = fmean(one.score for one in rewards)
        metrics["well_formed"] = fmean(one.well_formed for one in rewards)
        metrics |= {f"reward_of_{name}": fmean(one.own[name] for one in rewards) for name in rewards[0].own}
    for count in ("text_tokens", "latent_steps", "forward_passes", "tool_calls"):
        metrics[count] = fmean(getattr(episode, count) for episode in episodes)
    return metrics | {
        "truncated": fmean(episode.end != "eos" for episode in episodes),
        "groups": len(groups),
        "zero_variance_groups": sum(group.judged and not group.has_advantage for group in groups),
        "dropped_groups": sum(not group.judged for group in groups),
        "overflows": sum(map(_overflowed, episodes)),
        "tool_failures": sum(map(_tool_failed, episodes)),
        "reward_failures": sum(not (_overflowed(one) or _tool_failed(one)) for one in episodes) - len(rewards),
    }
