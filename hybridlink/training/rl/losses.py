"""A policy loss is an objective for a token, a way to average it, and a way from rewards to advantages.

The driver imports this module for the advantages, so it imports no torch.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean, stdev
from typing import TYPE_CHECKING, NamedTuple

from hybridlink.config.generation import Rules
from hybridlink.episode import Episode, Observation
from hybridlink.training.rl.learner_config import LearnerSettings

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Sample:
    episode: Episode
    advantage: float
    weight: float = 1.0  # Each of the episode's tokens has this weight in the loss.


class Tokens(NamedTuple):
    """Each tensor has the shape [tokens], for all that was sampled in a micro-batch."""

    logprobs: Tensor
    old_logprobs: Tensor  # These are from before the step's first update.
    advantage: Tensor
    episode: Tensor  # Each token has the index of its episode.


class Objective(NamedTuple):
    value: Tensor  # Training maximises this value of each token.
    clipped: Tensor  # The ratio has moved past its bound, in the direction that the advantage asks for.


def centred(rewards: Sequence[float]) -> list[float]:
    """Return the rewards less their group's mean. Equal rewards give exactly 0, not rounding noise."""
    if len(set(rewards)) < 2:
        return [0.0] * len(rewards)
    mean = fmean(rewards)
    return [reward - mean for reward in rewards]


def advantages(rewards: Sequence[float]) -> list[float]:
    """Return the rewards, standardised within their group."""
    spread = stdev(rewards) if len(rewards) > 1 else 0.0
    return [value / (spread + 1e-6) for value in centred(rewards)]


def ratio(logprobs: Tensor, old_logprobs: Tensor) -> Tensor:
    return (logprobs - old_logprobs).clamp(-20, 20).exp()


def surrogate(ratios: Tensor, advantage: Tensor, low: float, high: float, dual_clip: float | None) -> Tensor:
    """Return PPO's clipped objective of each token. For a bad action it is also bounded below, by `dual_clip`."""
    objective = (ratios * advantage).minimum(ratios.clamp(1 - low, 1 + high) * advantage)
    return objective.maximum(dual_clip * advantage).where(advantage < 0, objective) if dual_clip else objective


def token_clip(tokens: Tokens, low: float, high: float, dual_clip: float) -> Objective:
    return _clip(ratio(tokens.logprobs, tokens.old_logprobs), tokens.advantage, low, high, dual_clip)


def episode_clip(tokens: Tokens, low: float, high: float) -> Objective:
    """In GSPO, the geometric mean of an episode's ratios stands for each of them.

    The gradient stays with each token (GSPO-token), so that a teacher can give them advantages of their own.
    """
    change = (tokens.logprobs - tokens.old_logprobs).detach()
    mean = change.scatter_reduce(0, tokens.episode, change, "mean", include_self=False)[tokens.episode]
    return _clip(ratio(tokens.logprobs, tokens.logprobs.detach() - mean), tokens.advantage, low, high, None)


def capped_weight(tokens: Tokens, max_ratio: float) -> Objective:
    """In CISPO, the ratio only weights the gradient, so a token past the cap still teaches."""
    ratios = ratio(tokens.logprobs, tokens.old_logprobs).detach()
    value = ratios.clamp(max=max_ratio) * tokens.advantage * tokens.logprobs
    return Objective(value, (ratios > max_ratio) & (tokens.advantage > 0))


def _clip(ratios: Tensor, advantage: Tensor, low: float, high: float, dual_clip: float | None) -> Objective:
    clipped = ((ratios < 1 - low) & (advantage < 0)) | ((ratios > 1 + high) & (advantage > 0))
    return Objective(surrogate(ratios, advantage, low, high, dual_clip), clipped)


def importance_weights(learner_logprobs: Tensor, sampler_logprobs: Tensor, cap: float) -> Tensor:
    return (learner_logprobs - sampler_logprobs).exp().clamp(max=cap)


def kl_estimate(logprobs: Tensor, reference_logprobs: Tensor) -> Tensor:
    """Estimate KL(policy, reference) at each sampled token. The estimate is unbiased and never negative."""
    difference = (reference_logprobs - logprobs).clamp(-20, 20)
    return difference.exp() - difference - 1


def by_token(lengths: Sequence[int]) -> list[float]:
    return [1.0] * len(lengths)


def by_episode(lengths: Sequence[int]) -> list[float]:
    mean = fmean(lengths)
    return [mean / max(length, 1) for length in lengths]


def by_budget(lengths: Sequence[int], budget: int) -> list[float]:
    """In Dr. GRPO, the divisor does not depend on what was sampled."""
    return [fmean(lengths) / budget] * len(lengths)


def overlong_penalty(episode: Episode, rules: Rules, buffer: float) -> float:
    """DAPO's penalty grows from 0 to 1 over the last `buffer` of the budget. Each turn has its own budget."""
    spent = max(
        turn.kv_positions + rules.count_tool_tokens * sum(len(result.ids) for result in turn.of_type(Observation))
        for turn in episode.turns()
    )
    return min(max(1 - (rules.budget - spent) / (buffer * rules.budget), 0.0), 1.0)


@dataclass(frozen=True)
class PolicyLoss:
    objective: Callable[[Tokens], Objective]
    average: Callable[[Sequence[int]], list[float]] = by_token  # This maps lengths to token weights.
    advantages: Callable[[Sequence[float]], list[float]] = advantages
    overlong_buffer: float = 0.0
    mask_truncated: bool = False
    # The ratio is a whole episode's. Rounding in bf16 would pass its clip, so it never uses the sampler's log-probs.
    episode_ratio: bool = False

    def samples(self, episodes: Sequence[Episode], rewards: Sequence[float], rules: Rules) -> list[Sample]:
        """Return the episodes of one group that train, each measured against the whole group."""
        if self.overlong_buffer:
            penalties = [overlong_penalty(episode, rules, self.overlong_buffer) for episode in episodes]
            rewards = [reward - penalty for reward, penalty in zip(rewards, penalties, strict=True)]
        samples = [Sample(*pair) for pair in zip(episodes, self.advantages(rewards), strict=True)]
        return [sample for sample in samples if sample.episode.end == "eos" or not self.mask_truncated]

    def weighted(self, samples: Sequence[Sample]) -> list[Sample]:
        """Return one update's samples, with the weights that turn a mean over their tokens into this loss's average."""
        weights = self.average([len(sample.episode.logprobs) for sample in samples])
        return [replace(sample, weight=weight) for sample, weight in zip(samples, weights, strict=True)]


def policy_loss(config: LearnerSettings) -> PolicyLoss:
    ppo = partial(token_clip, low=config.clip, high=config.clip, dual_clip=config.dual_clip)
    match config.loss:
        case "grpo":
            return PolicyLoss(ppo, by_token if config.grpo.average == "token" else by_episode)
        case "dapo":
            objective, dapo = partial(ppo, high=config.dapo.clip_high), config.dapo
            return PolicyLoss(objective, overlong_buffer=dapo.overlong_buffer, mask_truncated=dapo.mask_truncated)
        case "dr_grpo":
            return PolicyLoss(ppo, partial(by_budget, budget=config.budget), centred)
        case "gspo":
            objective = partial(episode_clip, low=config.gspo.clip_low, high=config.gspo.clip_high)
            return PolicyLoss(objective, by_episode, episode_ratio=True)
        case "cispo":
            return PolicyLoss(partial(capped_weight, max_ratio=config.cispo.max_ratio))
