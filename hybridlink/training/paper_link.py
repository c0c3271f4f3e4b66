"""These terms train the paper's link and its latent decoder, in HybridSFT and in HybridRL."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from hybridlink.model.devices import upload
from hybridlink.model.hybrid import HybridModel

MSE_WEIGHT = 0.2


def link_error(predicted: Tensor, target: Tensor) -> Tensor:
    """Return the paper's distance between each predicted vector and its target, both [steps, hidden]."""
    predicted, target = predicted.float(), target.float()
    return 1 - F.cosine_similarity(predicted, target, dim=-1) + MSE_WEIGHT * (predicted - target).square().mean(-1)


def decoder_loss(model: HybridModel, latents: Tensor, chunks: Sequence[list[int]]) -> Tensor:
    """Return the summed cross-entropy of reading each of `latents` [steps, hidden] as its chunk."""
    assert model.paper_link.reader is not None and model.agent_config is not None
    size = model.agent_config.tokens_per_thought
    readings = [[*chunk, model.renderer.end_latent][:size] for chunk in chunks]  # `</latent>` ends a short chunk.
    places = (step * size + offset for step, ids in enumerate(readings) for offset in range(len(ids)))
    states = model.paper_link.reader(latents).flatten(0, 1)[upload(places, model.device, torch.long)]
    labels = upload((token for ids in readings for token in ids), model.device, torch.long)
    return -model.head(states, labels, torch.zeros_like(labels)).sum()
