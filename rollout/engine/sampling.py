"""Choosing the next token for many rows at once."""

import random
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from hybridlink.config.generation import Sampling


def penalise_repeats(logits: Tensor, contexts: list[list[int]], penalty: float) -> Tensor:
    """`contexts` holds each row's ids so far; -1, a latent step, is no token."""
    longest = max(map(len, contexts))
    ids = torch.tensor([context + [-1] * (longest - len(context)) for context in contexts], device=logits.device)
    seen = torch.zeros(len(logits), logits.size(1) + 1, dtype=torch.bool, device=logits.device)
    seen = seen.scatter_(1, ids + 1, True)[:, 1:]
    return torch.where(seen, torch.where(logits > 0, logits / penalty, logits * penalty), logits)


def sample(logits: Tensor, settings: Sampling, generators: Sequence[random.Random]) -> tuple[Tensor, Tensor]:
    """Tokens, and their log-probs under the distribution that they were drawn from (greedy: at temperature 1).

    Each row has its own generator, so its result does not depend on its batch mates.
    """
    if settings.temperature == 0:
        best, tokens = logits.max(-1)
        return tokens, best - logits.logsumexp(-1)
    logits = logits / settings.temperature
    order = None
    if settings.top_k or settings.top_p < 1:
        logits, order = logits.topk(min(settings.top_k or logits.size(1), logits.size(1)))
        if settings.top_p < 1:
            probabilities = logits.softmax(-1)
            logits = logits.masked_fill(probabilities.cumsum(-1) - probabilities >= settings.top_p, -torch.inf)
    logprobs = logits.log_softmax(-1)
    picks = _draw(logprobs.exp(), generators)
    tokens = picks if order is None else order.gather(1, picks)
    return tokens.squeeze(1), logprobs.gather(1, picks).squeeze(1)


def _draw(probabilities: Tensor, generators: Sequence[random.Random]) -> Tensor:
    """Choose a half of the tokens, then a half of that, and so on, each with a draw of its own.

    One draw against the cumulative sum would do too, but there rounding moves every token's boundary, so that
    another batch or device would change the token far more often.
    """
    levels = []
    while probabilities.size(1) > 1:
        levels.append(F.pad(probabilities, (0, 1)) if probabilities.size(1) % 2 else probabilities)
        probabilities = torch.add(*levels[-1].chunk(2, dim=1))
    draws = probabilities.new_tensor([[rng.random() for _ in levels] for rng in generators], dtype=torch.float64)
    picks = torch.zeros_like(probabilities, dtype=torch.long)
    for depth, level in enumerate(reversed(levels)):
        first, second = (half.gather(1, picks) for half in level.chunk(2, dim=1))
        picks += level.size(1) // 2 * (draws[:, depth, None] * (first + second) < second)
    return picks
