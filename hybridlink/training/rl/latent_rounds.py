"""Gradient through the thoughts, in parallel passes instead of step by step.

The recorded vectors are a fixed point of a round (`hybridlink.model.rounds`), so under the sampler's weights it changes
no value. What it adds is one more latent step for the gradient to travel back through.
"""

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor

from hybridlink.episode import Episode
from hybridlink.model.hybrid import HybridModel
from hybridlink.model.layout import Slot
from hybridlink.model.rounds import run_rounds
from hybridlink.model.rounds import thinking_parts as thinking_parts


def replay(model: HybridModel, episodes: Sequence[Episode], temperature: float, rounds: int) -> tuple[Tensor, Tensor]:
    """The log-probs of all that was sampled, and the latent vectors that they were computed from."""
    layout = model.lay_out(episodes)
    latents = layout.latents
    if latents is None:
        latents = torch.zeros(0, model.config.get_text_config().hidden_size, device=model.device)
    if rounds:
        latents = _recompute(model, episodes, latents, rounds)
        layout = dataclasses.replace(layout, latents=latents)
    return model.replay(layout, temperature), latents


def _recompute(model: HybridModel, episodes: Sequence[Episode], latents: Tensor, rounds: int) -> Tensor:
    # A rank without a latent step runs a prompt instead. Its empty result stays in the graph, so that under ZeRO all
    # ranks gather and reduce the same weights in the same order.
    layout = model.lay_out(thinking_parts(episodes) or [Episode(episodes[0].segments[:1])])
    before = layout.where(Slot.THOUGHT) - 1
    return run_rounds(
        model, lambda own: model.hidden_of(dataclasses.replace(layout, latents=own))[before], latents, rounds
    )
