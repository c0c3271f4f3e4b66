"""The arithmetic of GRPO."""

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


def advantages(rewards: Sequence[float]) -> list[float]:
    """Rewards standardised within their group. Equal rewards give exactly 0, not rounding noise over a tiny number."""
    if len(set(rewards)) < 2:
        return [0.0] * len(rewards)
    mean, spread = statistics.fmean(rewards), statistics.stdev(rewards)
    return [(reward - mean) / (spread + 1e-6) for reward in rewards]


def surrogate(logprobs: Tensor, old_logprobs: Tensor, advantage: Tensor, clip: float, dual_clip: float) -> Tensor:
    """The clipped objective of each token. For a bad action it is also bounded below, by `dual_clip`."""
    ratio = (logprobs - old_logprobs).clamp(-20, 20).exp()
    objective = (ratio * advantage).minimum(ratio.clamp(1 - clip, 1 + clip) * advantage)
    return objective.maximum(dual_clip * advantage).where(advantage < 0, objective)


def importance_weights(learner_logprobs: Tensor, sampler_logprobs: Tensor, cap: float) -> Tensor:
    return (learner_logprobs - sampler_logprobs).exp().clamp(max=cap)


def kl_estimate(logprobs: Tensor, reference_logprobs: Tensor) -> Tensor:
    """Unbiased for KL(policy, reference) at a sampled token, and never negative."""
    difference = (reference_logprobs - logprobs).clamp(-20, 20)
    return difference.exp() - difference - 1
