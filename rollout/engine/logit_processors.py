"""These changes to a sequence's logits depend on its tokens so far, so they run outside the CUDA graphs."""

import numpy as np
import torch
from torch import Tensor

from hybridlink.errors import InputError
from hybridlink.model.devices import upload
from rollout.engine.sampling import clamp_factor
from rollout.engine.sequence import Sequence


def process_logits(logits: Tensor, sequence: Sequence) -> None:
    """Apply one sequence's penalties and token mask to its `logits` [vocabulary], in place."""
    request, device = sequence.request, logits.device
    if request.sampling.repetition_penalty != 1:
        penalty = clamp_factor(request.sampling.repetition_penalty)
        seen = upload(np.unique(sequence.tokens).astype(np.int64), device)
        values = logits[seen]
        logits[seen] = torch.where(values > 0, values / penalty, values * penalty)
    if (request.frequency_penalty or request.presence_penalty) and (counts := sequence.token_counts()):
        penalties = [request.presence_penalty + request.frequency_penalty * count for count in counts.values()]
        logits[upload(list(counts), device)] -= upload(penalties, device)
    if (allowed := allowed_tokens(sequence)) is not None:
        logits.masked_fill_(~upload(allowed, device), -torch.inf)


def allowed_tokens(sequence: Sequence) -> Tensor | None:
    """Return the request's mask [vocabulary] for the next token. If its hook fails, so does the sequence."""
    try:
        allowed = sequence.request.allowed_tokens(sequence) if sequence.request.allowed_tokens else None
        if allowed is not None and allowed.shape != (sequence.renderer.size,):
            raise InputError(f"the logit mask has the shape {list(allowed.shape)}, and not [{sequence.renderer.size}]")
        if allowed is not None and not allowed.any():
            raise InputError("the logit mask allows no token")
    except Exception as error:  # The hook is the caller's code, so its failure ends only its own sequence.
        sequence.fail(error)
        return None
    return allowed
