"""Choosing the next token for many sequences at once, each with its own settings.

Nothing here reads a tensor on the host, so it can be part of a CUDA graph, and no row's values reach another row.
"""

import random
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from hybridlink.config.generation import Sampling

# The columns of a sequence's controls. From DRAWS on: a uniform number for each halving of the vocabulary.
TEMPERATURE, GREEDY, TOP_K, TOP_P, LOGIT_MASK, DRAWS = range(6)
_LARGEST = 1e30  # of a factor for fp32 logits; beyond it a distribution no longer changes
_ALL = 2.0  # as top_p: rounding can take a sum of probabilities to 1 before its end


@dataclass(frozen=True)
class Distribution:
    """What each row's token is drawn from; if greedy, at temperature 1."""

    scaled: Tensor  # logits, with the best at 0
    weights: Tensor
    log_total: Tensor

    def logprob(self, tokens: Tensor) -> Tensor:
        return self.scaled.gather(1, tokens[:, None]).squeeze(1) - self.log_total


def clamp_factor(value: float) -> float:
    return min(max(value, 1 / _LARGEST), _LARGEST)


def is_filtered(sampling: Sampling) -> bool:
    return sampling.temperature > 0 and (sampling.top_k > 0 or sampling.top_p < 1)


def halvings(vocabulary: int) -> int:
    return (vocabulary - 1).bit_length()


def greedy_controls(temperature: float, logit_mask: int, vocabulary: int) -> list[float]:
    return [clamp_factor(temperature or 1), 1, vocabulary, _ALL, logit_mask, *[0] * halvings(vocabulary)]


def token_controls(sampling: Sampling, logit_mask: int, vocabulary: int, rng: random.Random) -> list[float]:
    """Each sequence has its own generator, so its result depends on neither its batch mates nor the device."""
    if not sampling.temperature:
        return greedy_controls(1, logit_mask, vocabulary)
    top_k, top_p = min(sampling.top_k or vocabulary, vocabulary), sampling.top_p if sampling.top_p < 1 else _ALL
    draws = [rng.random() for _ in range(halvings(vocabulary))]
    return [clamp_factor(sampling.temperature), 0, top_k, top_p, logit_mask, *draws]


def distribution(logits: Tensor, controls: Tensor, candidates: int) -> Distribution:
    """`candidates` is 0 if no row has top_k or top_p, and otherwise at least the largest top_k of those that have.

    `logits` is overwritten.
    """
    scaled = logits.sub_(logits.amax(-1, keepdim=True)).div_(controls[:, TEMPERATURE, None].float())
    if candidates:
        scaled = scaled.masked_fill_(scaled < _threshold(scaled, controls, candidates), -torch.inf)
    weights = scaled.exp()
    return Distribution(scaled, weights, weights.sum(-1).log())


def _threshold(scaled: Tensor, controls: Tensor, candidates: int) -> Tensor:
    """The least logit that top_k and then top_p let through. The best token always passes."""
    vocabulary = scaled.size(1)
    ranked = scaled.sort(descending=True).values if candidates == vocabulary else scaled.topk(candidates).values
    top_k, top_p = controls[:, TOP_K, None], controls[:, TOP_P, None]
    within = torch.arange(candidates, device=scaled.device) < top_k.long()
    probabilities = ranked.masked_fill(~within, -torch.inf).softmax(-1)
    kept = within & (probabilities.cumsum(-1) - probabilities < top_p.float())
    least = ranked.gather(1, (kept.sum(-1, keepdim=True) - 1).clamp(min=0))
    return least.masked_fill((top_k == vocabulary) & (top_p > 1), -torch.inf)


def draw(weights: Tensor, controls: Tensor) -> Tensor:
    """Choose a half of the tokens, then a half of that, and so on, each with a draw of its own.

    One draw against the cumulative sum would do too, but there rounding moves every token's boundary, so that
    another batch or device would change the token far more often.
    """
    levels = []
    while weights.size(1) > 1:
        levels.append(F.pad(weights, (0, 1)) if weights.size(1) % 2 else weights)
        weights = torch.add(*levels[-1].chunk(2, dim=1))
    picks = torch.zeros_like(weights, dtype=torch.long)
    for depth, level in enumerate(reversed(levels)):
        first, second = (half.gather(1, picks) for half in level.chunk(2, dim=1))
        picks = picks + level.size(1) // 2 * (controls[:, DRAWS + depth, None] * (first + second) < second)
    return picks.squeeze(1)
