"""A reading gives what a latent vector says, and how much of the vector that accounts for."""

import functools
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from hybridlink.episode import Thought
from hybridlink.model.hybrid import HybridModel
from hybridlink.model.links.paper import HybridLink

_NEAREST = 5


@dataclass(frozen=True)
class Reading:
    ids: list[int]  # This is the decoded chunk or, without a latent decoder, the nearest token.
    confidence: float | None  # The decoder gives the whole chunk this probability.
    nearest: list[tuple[int, float]]  # Each token has its cosine, and the first is the paper's readability.
    unexplained: float  # This share of the vector's squared length is orthogonal to the chunk's embedding.

    @property
    def unreadable(self) -> bool:
        """A step is unreadable if the decoder is unsure of its chunk, or the chunk explains little of its vector."""
        return (self.confidence is not None and self.confidence < 0.5) or self.unexplained > 0.5


class ThoughtReader:
    def __init__(self, model: HybridModel) -> None:
        self._model = model

    @functools.cached_property
    def _directions(self) -> Tensor:
        return self._model.token_directions()

    def read_thought(self, thought: Thought) -> list[Reading]:
        """Return a reading of each step. Those of a merged thought are exact, since its vectors were made from them."""
        if thought.merged:
            return [Reading(chunk, 1.0, [], 0.0) for chunk in thought.chunk_ids]
        return [] if thought.latents is None else self.read(thought.latents)

    @torch.inference_mode()
    def read(self, latents: Tensor) -> list[Reading]:
        latents = latents.to(self._directions)
        cosines, tokens = (F.normalize(latents, dim=-1) @ self._directions.T).topk(_NEAREST)
        chunks, confidences = self._decode(latents) or (tokens[:, :1].tolist(), [None] * len(latents))
        unexplained = 1 - F.cosine_similarity(latents.float(), self._model.embed_chunks(chunks).float()).square()
        nearest = [[*zip(*pair, strict=True)] for pair in zip(tokens.tolist(), cosines.tolist(), strict=True)]
        return [Reading(*values) for values in zip(chunks, confidences, nearest, unexplained.tolist(), strict=True)]

    def _decode(self, latents: Tensor) -> tuple[list[list[int]], list[float | None]] | None:
        model = self._model
        if not (isinstance(model.link, HybridLink) and model.link.reader):
            return None
        chunks: list[list[int]] = []
        confidences: list[float | None] = []
        for states in model.link.reader(latents):  # Each step has a row of logits for every offset.
            logprobs, best = model.head.logits(states).log_softmax(-1).max(-1)
            size = [*best.tolist()[1:], model.renderer.end_latent].index(model.renderer.end_latent) + 1
            chunks.append(best[:size].tolist())
            confidences.append(float(logprobs[: size + 1].sum().exp()))
        return chunks, confidences
