"""The readability term keeps the paper link's thoughts readable while rewards move them.

RL has no gold text for a thought, but two things can be asked without one: that a thought stays near the embedding of
what it reads as, and that the latent decoder still reads that embedding rightly as the embeddings and the head move.
The decoder never trains on its own reading of a thought, which would hold on to a reading that RL has made untrue.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hybridlink.episode import Episode, Thought
from hybridlink.model.head import CHUNK_LOGITS
from hybridlink.model.hybrid import HybridModel
from hybridlink.training.paper_link import decoder_loss, link_error


def reading_parameters(model: HybridModel) -> list[nn.Parameter]:
    """Return the parameters that `read_chunks` needs whole."""
    if model.paper_link.reader is None:
        return [model.embedder.table.weight]
    return [*model.paper_link.reader.parameters(), *model.head.parameters()]


@torch.no_grad()
def read_chunks(model: HybridModel, episodes: Sequence[Episode]) -> list[list[int]]:
    """Return the decoder's reading of each recorded latent vector, or without a decoder its nearest token.

    It calls no module, since ZeRO-3's hooks would tie the ranks to equal numbers of calls.
    """
    assert model.agent_config is not None
    spans = [span.latents for episode in episodes for span in episode.of_type(Thought) if span.latents is not None]
    if not spans:
        return []
    rows = max(1, CHUNK_LOGITS // (model.renderer.size * model.agent_config.tokens_per_thought))
    parts = torch.cat(spans).to(model.device, non_blocking=True).split(rows)
    if (decoder := model.paper_link.reader) is None:
        directions = F.normalize(model.embedder.table.weight[: model.renderer.size], dim=-1)
        return torch.cat([(part.to(directions) @ directions.T).argmax(-1, keepdim=True) for part in parts]).tolist()
    best = [model.head.logits(decoder.forward(part).flatten(0, 1)).argmax(-1).view(len(part), -1) for part in parts]
    end = model.renderer.end_latent
    return [ids[: [*ids, end].index(end, 1)] for ids in torch.cat(best).tolist()]


def readability_loss(model: HybridModel, latents: Tensor, chunks: Sequence[list[int]]) -> Tensor:
    """Return the term's sum over `latents` [steps, hidden], whose readings are `chunks`."""
    assert model.agent_config is not None
    with torch.no_grad():
        embeddings = model.embed_chunks(chunks)
    loss = link_error(latents, embeddings).sum()
    if model.paper_link.reader is None:
        return loss
    return loss + decoder_loss(model, embeddings, chunks) / model.agent_config.tokens_per_thought
