"""From a group's episodes to its advantages, and from a step's groups to its metrics."""

import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from hybridlink import markup
from hybridlink.episode import Episode, Observation, Text, Thought
from hybridlink.errors import RunStopped
from hybridlink.training.rl.grpo import Sample
from hybridlink.training.rl.losses import PolicyLoss
from hybridlink.training.rl.prompts import RolloutRequest
from hybridlink.training.rl.reward_config import RewardConfig
from hybridlink.utils.console import log
from rewards.scorers.registry import score
from rewards.terms import Reward, reward, with_cost, with_functions
from tools.base import ToolUnavailable
from tools.plugins.hosted import HostedFunction

_FATAL = (RunStopped, ToolUnavailable, OSError, MemoryError)  # the machine's fault, which every episode would meet
_UNSCORED = ("overflows", "tool_failures", "reward_failures", "environment_failures")
_FAILED_STEPS = 3  # in a row, before a run gives up


@dataclass(frozen=True)
class Unscored:
    """Why an episode has no reward, through no fault of the policy's."""

    metric: str  # that counts it
    cause: str


@dataclass(frozen=True)
class Group:
    request: RolloutRequest
    episodes: list[Episode]
    rewards: list[Reward | None]
    unscored: list[Unscored]  # one for each None among the rewards
    samples: list[Sample]  # the episodes that train, each measured against the others

    @property
    def scored(self) -> bool:
        return any(self.rewards)

    @property
    def has_advantage(self) -> bool:
        return any(sample.advantage for sample in self.samples)

    def records(self) -> list[dict[str, Any]]:
        pairs = zip(self.episodes, self.rewards, strict=True)
        return [self.request.problem.record_with(episode) | {"reward": one and one.total} for episode, one in pairs]


def check_scorers(scorers: Iterable[str]) -> None:
    """Math-Verify runs in a process of its own, which should fail before the models are loaded if it has to."""
    if "math" in scorers and score("\\sqrt{4}", ["2"], "math") != 1:
        raise RunStopped("Math-Verify does not find that \\sqrt{4} equals 2, so it would score right answers as wrong")


def score_episode(
    request: RolloutRequest, episode: Episode, config: RewardConfig, functions: Sequence[HostedFunction] = ()
) -> Reward | Unscored:
    if episode.failure:
        return Unscored("environment_failures", f"the environment failed in {episode.failure}")
    for result in episode.of_type(Observation):
        if result.status == "failed":
            return Unscored("tool_failures", f"the {result.tool} tool failed: {markup.unwrap_result(result.text)}")
    if episode.end in ("invalid:observation_overflow", "invalid:prompt_overflow"):
        return Unscored("overflows", "a prompt or a tool's result did not fit in rules.max_context")
    try:
        earned = reward(episode, request.problem, request.scorer, config)
        if config.functions:
            earned = with_functions(earned, episode, request.problem, request.scorer, config, functions)
    except _FATAL:
        raise
    except Exception as error:
        return reward_failure(str(error))
    return earned if math.isfinite(earned.total) else reward_failure(f"its terms add up to {earned.total}")


@functools.lru_cache(256)
def reward_failure(reason: str) -> Unscored:
    """Warns once for each reason: a broken reward fails on every episode in the same way."""
    log.warning("The reward failed: %s", reason)
    return Unscored("reward_failures", f"the reward failed: {reason}")


def make_group(
    request: RolloutRequest,
    episodes: list[Episode],
    outcomes: Sequence[Reward | Unscored],
    config: RewardConfig,
    loss: PolicyLoss,
) -> Group:
    rewards = [one if isinstance(one, Reward) else None for one in outcomes]
    if config.cost:
        rewards = with_cost(rewards, episodes, config.cost)
    scored, totals = [*itertools.compress(episodes, rewards)], [one.total for one in rewards if one]
    samples = loss.samples(scored, totals, request.rules) if scored else []
    return Group(request, episodes, rewards, [one for one in outcomes if isinstance(one, Unscored)], samples)


class FailureWatch:
    """Stops a run in which, step after step, no episode gets a reward or no tool call works."""

    def __init__(self, steps: int) -> None:
        self._limit, self._failed = min(steps, _FAILED_STEPS), 0

    def check(self, groups: Sequence[Group], step: int) -> None:
        calls = [result for group in groups for one in group.episodes for result in one.of_type(Observation)]
        # `error` is also what a call gets that is too malformed to reach its tool.
        statuses = {call.status for call in calls} - {"error"}
        nothing_scored = not any(group.scored for group in groups)
        self._failed = self._failed + 1 if nothing_scored or statuses == {"failed"} else 0
        if self._failed >= self._limit:
            causes = [one.cause for group in groups for one in group.unscored]
            what = "no episode could be scored" if nothing_scored else "no tool call worked"
            cause = " ".join(max(causes, key=causes.count).split())[:300]
            raise RunStopped(f"{what} in {self._failed} step(s) in a row; most often {cause}")
        if nothing_scored:
            log.warning("Step %d: every group was dropped; metrics.jsonl counts the causes.", step)


def step_metrics(groups: Sequence[Group], step: int) -> dict[str, float]:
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
    staleness = [_staleness(episode, step - 1) for episode in episodes]
    unscored = [one.metric for group in groups for one in group.unscored]
    return metrics | {
        "truncated": fmean(episode.end != "eos" and not episode.failure for episode in episodes),
        "staleness": fmean(staleness),
        "max_staleness": max(staleness),
        "groups": len(groups),
        "zero_variance_groups": sum(group.scored and not group.has_advantage for group in groups),
        "dropped_groups": sum(not group.scored for group in groups),
        **{metric: unscored.count(metric) for metric in _UNSCORED},
    }


def _staleness(episode: Episode, version: int) -> int:
    """Steps from the weights that began the episode to those that it is about to train."""
    versions = (part.policy_version for part in episode.segments if isinstance(part, Text | Thought))
    return version - min(versions, default=version)
