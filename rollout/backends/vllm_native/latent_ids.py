"""Ids beyond the vocabulary that stand for latent vectors.

An id means one vector until `clear`. So all that vLLM does with ids is right for latent positions too: it may hash
them for its prefix cache, or compute them again after a preemption.
"""

import hashlib
from collections.abc import Callable

import torch
from torch import Tensor


class LatentIds:
    def __init__(self, first: int, embed_tokens: Callable[[Tensor], Tensor]) -> None:
        self._first, self._embed_tokens = first, embed_tokens
        self._vectors: list[Tensor] = []
        self._by_digest: dict[bytes, int] = {}

    def __len__(self) -> int:
        return len(self._vectors)

    def of(self, latent: Tensor) -> int:
        """Equal vectors get the same id, so that a later turn finds the earlier one in the cache."""
        digest = hashlib.sha256(latent.contiguous().view(torch.uint8).numpy().data).digest()
        if digest not in self._by_digest:
            self._by_digest[digest] = self._first + len(self._vectors)
            self._vectors.append(latent)
        return self._by_digest[digest]

    def embed(self, ids: Tensor) -> Tensor:
        latent = ids >= self._first
        embeddings = self._embed_tokens(ids.masked_fill(latent, 0))
        if chosen := ids[latent].tolist():
            embeddings[latent] = torch.stack([self._vectors[one - self._first] for one in chosen]).to(embeddings)
        return embeddings

    def clear(self) -> None:
        self._vectors, self._by_digest = [], {}
