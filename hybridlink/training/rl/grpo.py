"""GRPO and its variants share this arithmetic."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from hybridlink.episode import Episode

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Sample:
    episode: Episode
    advantage: float
    weight: float = 1.0  # Each of the episode's tokens has this weight in the loss.


def centred(rewards: Sequence[float]) -> list[float]:
    """Return the rewards less their group's mean. Equal rewards give exactly 0, not rounding noise."""
    if len(set(rewards)) < 2:
        return [0.0] * len(rewards)
    mean = statistics.fmean(rewards)
    return [reward - mean for reward in rewards]


def advantages(rewards: Sequence[float]) -> list[float]:
    """Return the rewards, standardised within their group."""
    spread = statistics.stdev(rewards) if len(rewards) > 1 else 0.0
    return [value / (spread + 1e-6) for value in centred(rewards)]


def ratio(logprobs: Tensor, old_logprobs: Tensor) -> Tensor:
    return (logprobs - old_logprobs).clamp(-20, 20).exp()


def surrogate(ratios: Tensor, advantage: Tensor, low: float, high: float, dual_clip: float | None) -> Tensor:
    """Return PPO's clipped objective of each token. For a bad action it is also bounded below, by `dual_clip`."""
    objective = (ratios * advantage).minimum(ratios.clamp(1 - low, 1 + high) * advantage)
    return objective.maximum(dual_clip * advantage).where(advantage < 0, objective) if dual_clip else objective


def importance_weights(learner_logprobs: Tensor, sampler_logprobs: Tensor, cap: float) -> Tensor:
    return (learner_logprobs - sampler_logprobs).exp().clamp(max=cap)


def kl_estimate(logprobs: Tensor, reference_logprobs: Tensor) -> Tensor:
    """Estimate KL(policy, reference) at each sampled token. The estimate is unbiased and never negative."""
    difference = (reference_logprobs - logprobs).clamp(-20, 20)
    return difference.exp() - difference - 1
