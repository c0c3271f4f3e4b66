"""Ids beyond the vocabulary stand for latent vectors.

An id means one vector until `clear`. So all that vLLM does with ids is right for latent positions too: it may hash
them for its prefix cache, feed them in chunks, or compute them again after a preemption.
"""

import hashlib
from collections.abc import Iterable

import torch
from torch import Tensor

# vLLM holds ids in 32 bits. Its workers number the vectors that they make from the vocabulary's end; ours start here.
_FIRST = 1 << 30
_ROOM = 1 << 29


class LatentIds:
    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        """The prefix cache must be cleared too, because the same ids are then given out again."""
        self._next, self._newest_adopted = _FIRST, 0
        self._by_identity: dict[int, tuple[Tensor, int]] = {}  # Holding a vector keeps its `id` unique.
        self._by_digest: dict[bytes, int] = {}
        self._undigested: list[int] = []  # These are hashed only when a vector has to be found by its value.
        self._sent: set[int] = set()

    def __len__(self) -> int:
        return len(self._by_identity)

    @property
    def exhausted(self) -> bool:
        return max(self._next - _FIRST, self._newest_adopted) > _ROOM

    def adopt(self, vector: Tensor, latent_id: int) -> None:
        """Note a vector that the workers made."""
        self._by_identity[id(vector)] = vector, latent_id
        self._undigested.append(id(vector))
        self._newest_adopted = latent_id

    def of(self, vector: Tensor) -> int:
        """Equal vectors get the same id, so that a later turn finds the earlier one in the prefix cache."""
        if known := self._by_identity.get(id(vector)):
            return known[1]
        while self._undigested:
            adopted, latent_id = self._by_identity[self._undigested.pop()]
            self._by_digest[_digest(adopted)] = latent_id
        latent_id = self._by_digest.setdefault(_digest(vector), self._next)
        self._next += latent_id == self._next
        self._by_identity[id(vector)] = vector, latent_id
        return latent_id

    def prompt(self, ids: list[int], latents: dict[int, Tensor]) -> tuple[list[int], dict[int, Tensor]]:
        """Return `ids` with the latent positions filled in, and the vectors that the workers do not have yet."""
        ids, unsent = list(ids), {}
        for position, vector in latents.items():
            latent_id = ids[position] = self.of(vector)
            if latent_id not in self._sent:
                unsent[latent_id] = vector
        self._sent.update(unsent)
        return ids, unsent

    def retain(self, vectors: Iterable[Tensor]) -> set[int]:
        """Keep only these vectors, and return the ids that the workers must keep. A dropped one may get a new id."""
        self._by_identity = {id(vector): (vector, self.of(vector)) for vector in vectors}
        self._by_digest, self._undigested = {}, [*self._by_identity]
        self._sent &= {latent_id for _, latent_id in self._by_identity.values()}
        return set(self._sent)


def _digest(vector: Tensor) -> bytes:
    return hashlib.sha256(vector.contiguous().view(torch.uint8).numpy().data).digest()
