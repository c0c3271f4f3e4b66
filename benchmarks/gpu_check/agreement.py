"""These functions test whether episodes are the greedy ones of plain transformers.

With random weights the best two logits are often closer than bf16 can tell, so two right decoders soon part ways.
Instead each episode is teacher-forced through transformers, and every step has to be right up to rounding.
"""

import random
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmarks.gpu_check.scale import Shape
from hybridlink.episode import Episode
from hybridlink.model.layout import lay_out
from hybridlink.model.links.paper import HybridLink

_SLACK = 3  # Both sides round, and each in its own way.
_FP32 = 1e-3


class Deviation(NamedTuple):
    """Each field is the worst value over all steps."""

    margin: float  # The best logit is this far above the chosen token's.
    logprob: float  # This is the error in the chosen token's log-prob.
    latent: float  # This is the error in a latent vector, over its length.

    def within(self, bounds: "Deviation") -> bool:
        return all(value <= bound for value, bound in zip(self, bounds, strict=True))  # NaN is within no bound.


@torch.no_grad()
def deviation(backbone: Any, link: HybridLink, episodes: Sequence[Episode], end_latent: int) -> Deviation:
    """The model never favours an anchor that the rules mask, so no logit mask is needed."""
    margins, logprob_errors, latent_errors = [], [], []
    for episode in episodes:
        layout = lay_out([episode], end_latent, backbone.device)
        if layout.latents is None:
            raise ValueError("an episode has no latent step, though the model is made to think")
        thinks, spoken = (layout.ids < 0).nonzero().squeeze(1), layout.sampled.nonzero().squeeze(1)
        inputs = backbone.get_input_embeddings()(layout.ids.clamp(min=0))
        inputs[thinks] = layout.latents.to(inputs)
        hidden = _hidden(backbone, inputs)
        logprobs = _logprobs(backbone, hidden[spoken - 1])
        chosen = logprobs.gather(1, layout.ids[spoken, None]).squeeze(1)
        margins.append(logprobs.amax(1) - chosen)
        logprob_errors.append((chosen - chosen.new_tensor(episode.logprobs)).abs())
        latent_errors.append(_relative_error(inputs[thinks], link(hidden[thinks - 1])))
    return Deviation(*(torch.cat(values).max().item() for values in (margins, logprob_errors, latent_errors)))


@torch.no_grad()
def rounding_bounds(backbone: Any, link: HybridLink, shape: Shape) -> Deviation:
    """Bound what rounding may explain, by how far transformers itself is from fp32. The model ends in fp32."""
    ids = torch.tensor(random.Random(0).choices(shape.word_ids, k=256), device=backbone.device)
    inputs = backbone.get_input_embeddings()(ids)
    inputs[128:192] = link(_hidden(backbone, inputs))[127:191]

    def outputs() -> tuple[Tensor, Tensor]:
        hidden = _hidden(backbone, inputs.to(backbone.dtype))
        return _logprobs(backbone, hidden), link(hidden)

    logprobs, latents = outputs()
    backbone.float(), link.float()
    exact_logprobs, exact_latents = outputs()
    contenders = exact_logprobs > exact_logprobs.amax(1, keepdim=True) - 1
    logprob = _SLACK * (logprobs - exact_logprobs)[contenders].abs().max().item() + _FP32
    return Deviation(logprob, logprob, _SLACK * _relative_error(latents, exact_latents).max().item() + _FP32)


def _hidden(backbone: Any, inputs: Tensor) -> Tensor:
    return backbone.model(inputs_embeds=inputs[None], use_cache=False).last_hidden_state[0]


def _logprobs(backbone: Any, hidden: Tensor) -> Tensor:
    return backbone.lm_head(hidden).float().log_softmax(-1)


def _relative_error(found: Tensor, expected: Tensor) -> Tensor:
    return (found.float() - expected.float()).norm(dim=1) / expected.float().norm(dim=1)
