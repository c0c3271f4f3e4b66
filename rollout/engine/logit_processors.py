"""Changes to a sequence's logits that depend on its tokens so far. They run outside the CUDA graphs."""

import torch
from torch import Tensor

from hybridlink.errors import InputError
from rollout.engine.sampling import clamp_factor
from rollout.engine.sequence import Sequence


def process_logits(logits: Tensor, sequence: Sequence) -> None:
    """Change one sequence's logits in place."""
    request = sequence.request
    if request.sampling.repetition_penalty != 1:
        penalty = clamp_factor(request.sampling.repetition_penalty)
        seen = _sent(list({*sequence.ids} - {-1}), torch.long, logits)  # a latent step is no token
        values = logits[seen]
        logits[seen] = torch.where(values > 0, values / penalty, values * penalty)
    if request.frequency_penalty or request.presence_penalty:
        counts = sequence.token_counts()
        penalties = [request.presence_penalty + request.frequency_penalty * count for count in counts.values()]
        logits[_sent(list(counts), torch.long, logits)] -= _sent(penalties, torch.double, logits).float()
    if request.allowed_tokens:
        try:
            _mask(logits, request.allowed_tokens(sequence))
        except Exception as error:  # the hook is the caller's code, and costs only its own sequence
            sequence.fail(error)


def _mask(logits: Tensor, allowed: Tensor | None) -> None:
    if allowed is None:
        return
    if not allowed.any():
        raise InputError("the logit mask allows no token")
    logits.masked_fill_(~allowed.to(logits.device, non_blocking=True), -torch.inf)


def _sent(values: list[int] | list[float], dtype: torch.dtype, like: Tensor) -> Tensor:
    return torch.tensor(values, dtype=dtype).to(like.device, non_blocking=True)
