"""Choosing the next token for many rows at once."""

import torch
from torch import Tensor

from hybridlink.decoding import Sampling


def penalise_repeats(logits: Tensor, contexts: list[list[int]], penalty: float) -> Tensor:
    """`contexts` holds each row's ids so far; -1, a latent step, is no token."""
    longest = max(map(len, contexts))
    ids = torch.tensor([context + [-1] * (longest - len(context)) for context in contexts], device=logits.device)
    seen = torch.zeros(len(logits), logits.size(1) + 1, dtype=torch.bool, device=logits.device)
    seen = seen.scatter_(1, ids + 1, True)[:, 1:]
    return torch.where(seen, torch.where(logits > 0, logits / penalty, logits * penalty), logits)


def sample(logits: Tensor, settings: Sampling, draws: Tensor) -> tuple[Tensor, Tensor]:
    """Tokens, and their log-probs under the distribution that they were drawn from (greedy: at temperature 1).

    Row i takes the token at quantile `draws[i]`. The draws come from each request's own generator, so a row's result
    does not depend on its batch mates.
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
    cumulative = logprobs.exp().cumsum(-1, dtype=torch.float64)  # fp32 would round small probabilities away
    picks = torch.searchsorted(cumulative, draws[:, None] * cumulative[:, -1:], right=True).clamp(
        max=logits.size(1) - 1
    )
    tokens = picks if order is None else order.gather(1, picks)
    return tokens.squeeze(1), logprobs.gather(1, picks).squeeze(1)
