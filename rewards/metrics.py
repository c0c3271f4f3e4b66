"""These functions summarise scored groups. Every mean counts every episode, including those without a reward."""

from collections.abc import Mapping, Sequence
from statistics import fmean

from hybridlink.episode import Observation
from hybridlink.errors import RunStopped
from hybridlink.utils.console import log
from rewards.failures import with_floor
from rewards.groups import Group

_COSTS = ("text_tokens", "latent_steps", "forward_passes", "kv_positions", "merged_tokens", "tool_calls")
_UNSCORED = ("overflows", "tool_failures", "reward_failures", "environment_failures")
_FAILED_STEPS = 3  # A run gives up after this many in a row.
_FLOOR = "eval_reward_floor"


def mean_of_all(values: Sequence[float | None], floor: float = 0.0) -> float:
    return fmean(with_floor(values, floor))


def step_metrics(groups: Sequence[Group], step: int) -> dict[str, float]:
    episodes = [episode for group in groups for episode in group.episodes]
    rewards = [reward for group in groups for reward in group.rewards]
    metrics: dict[str, float] = {}
    if scored := next(filter(None, rewards), None):
        for metric, part in {"reward": "total", "accuracy": "score", "well_formed": "well_formed"}.items():
            metrics[metric] = mean_of_all([getattr(reward, part, None) for reward in rewards])
        for name in scored.own:
            metrics[f"reward_of_{name}"] = mean_of_all(
                [reward.own[name].reward if reward else None for reward in rewards]
            )
    logged = [pair for reward in rewards if reward for result in reward.own.values() for pair in result.metrics]
    for name in dict(logged):
        metrics[f"logged_{name}"] = fmean(value for own, value in logged if own == name)
    # An episode that failed before its first token has no version.
    staleness = [step - 1 - episode.policy_version if episode.kv_positions else 0 for episode in episodes]
    unscored = [reason.metric for group in groups for reason in group.unscored]
    return metrics | {
        **{cost: fmean(getattr(episode, cost) for episode in episodes) for cost in _COSTS},
        "truncated": fmean(episode.end != "eos" and not episode.failure for episode in episodes),
        "staleness": fmean(staleness),
        "max_staleness": max(staleness),
        "groups": len(groups),
        "zero_variance_groups": sum(group.scored and not group.has_advantage for group in groups),
        "dropped_groups": sum(not group.scored for group in groups),
        **{metric: unscored.count(metric) for metric in _UNSCORED},
    }


def validation_rewards(groups: Sequence[Group], earlier_rows: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """An episode without a reward counts as 0, or as the lowest reward of any validation so far if that is lower."""
    totals = [reward.total if reward else None for group in groups for reward in group.rewards]
    if not (known := [total for total in totals if total is not None]):
        return {"eval_unscored": len(totals)}
    floor = min(0.0, *known, *(row.get(_FLOOR, 0.0) for row in earlier_rows))
    return {"eval_reward": mean_of_all(totals, floor), "eval_unscored": len(totals) - len(known), _FLOOR: floor}


def reward_margin(earlier: Mapping[str, float], now: Mapping[str, float], episodes: int) -> float:
    """Return how much an earlier `eval_reward` would fall if its failed episodes counted as today's floor."""
    return earlier.get("eval_unscored", 0) / episodes * (earlier.get(_FLOOR, 0.0) - now.get(_FLOOR, 0.0))


class FailureWatch:
    """The watch stops a run in which, step after step, no episode gets a reward or no tool call works."""

    def __init__(self, steps: int) -> None:
        self._limit, self._failed = min(steps, _FAILED_STEPS), 0

    def check(self, groups: Sequence[Group], step: int) -> None:
        calls = [result for group in groups for episode in group.episodes for result in episode.of_type(Observation)]
        # A call that is too malformed to reach its tool also has the status `error`.
        statuses = {call.status for call in calls} - {"error"}
        nothing_scored = not any(group.scored for group in groups)
        self._failed = self._failed + 1 if nothing_scored or statuses == {"failed"} else 0
        if self._failed >= self._limit:
            causes = [reason.cause for group in groups for reason in group.unscored]
            what = "no episode could be scored" if nothing_scored else "no tool call worked"
            cause = " ".join(max(causes, key=causes.count).split())[:300]
            raise RunStopped(f"{what} in {self._failed} step(s) in a row; most often {cause}")
        if nothing_scored:
            log.warning("Step %d: every group was dropped; metrics.jsonl counts the causes.", step)
