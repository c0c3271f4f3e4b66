"""Latent steps in parallel rounds instead of one by one, for HybridSFT and HybridRL.

A round runs the backbone over the present vectors and applies the link to the state before each. After k rounds the
first k vectors of an episode are those that generation gives, and the gradient reaches k steps back.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from hybridlink.episode import Episode, Thought
from hybridlink.model.attention import Kernel, Packed
from hybridlink.model.hybrid import HybridModel
from hybridlink.model.layout import Layout, Slot

_KeysAndValues = dict[int, tuple[Tensor, Tensor]]  # by layer


def run_rounds(model: HybridModel, states: Callable[[Tensor], Tensor], latents: Tensor, rounds: int) -> Tensor:
    """`states` gives, for all latent vectors, the hidden state before each."""
    for _ in range(rounds):
        latents = model.think(states(latents))
    return latents


def thinking_parts(episodes: Sequence[Episode]) -> list[Episode]:
    """What a round runs: each episode up to its last latent step, since nothing later can change a thought."""
    parts = []
    for episode in episodes:
        ends = [end for end, part in enumerate(episode.segments, 1) if isinstance(part, Thought) and part.steps]
        parts += [Episode(episode.segments[: ends[-1]])] if ends else []
    return parts


def self_condition(model: HybridModel, layout: Layout, gold: Tensor, rounds: int) -> Tensor:
    """The states of whole episodes whose spans hold the link's outputs, after `rounds` that start from `gold`."""
    passes, steps = _Passes(model, layout, gold), layout.where(Slot.THOUGHT)
    width = gold.size(1)  # a state may have those of the earlier layers in front
    latents = run_rounds(model, lambda own: passes.run(own, passes.reach)[steps - 1, -width:], gold[steps], rounds)
    return passes.run(latents, np.array(layout.lengths))


class _Passes:
    """Passes over the same episodes. What precedes an episode's first latent step is run once, and keeps its gradient.

    Every episode has a position in every pass, so that all ranks of ZeRO-3 make the same calls.
    """

    def __init__(self, model: HybridModel, layout: Layout, gold: Tensor) -> None:
        self._model, self._layout, self._gold = model, layout, gold
        self._starts = np.cumsum(layout.lengths) - layout.lengths
        steps = [np.flatnonzero(slots == Slot.THOUGHT) for slots in np.split(layout.host_slots, self._starts[1:])]
        self._fixed = np.array([own[0] if len(own) else 1 for own in steps]) * model.packs
        self.reach = np.maximum([own.max(initial=0) for own in steps], self._fixed + 1)
        self._past: _KeysAndValues = {}
        self._known: tuple[Tensor, Tensor] | None = None  # the fixed places, and their states
        if model.packs:
            places, positions = map(layout.upload, self._between(0 * self._fixed, self._fixed))
            plan = _Keeping(Packed(self._fixed.tolist(), gold.device), self._past)
            self._known = places, model.run(gold[places], positions, plan)

    def run(self, latents: Tensor, ends: np.ndarray) -> Tensor:
        """A state for each position of the layout; zeros from each episode's end on."""
        model, layout, lengths = self._model, self._layout, (ends - self._fixed).tolist()
        own, positions = self._between(self._fixed, ends)
        places = layout.upload(own)
        inputs = self._gold.index_put((layout.where(Slot.THOUGHT),), latents.to(self._gold.dtype))[places]
        if self._known is None:
            states = model.hidden(inputs, lengths)
        else:
            order = layout.upload(np.argsort(np.concatenate([self._between(0 * ends, self._fixed)[0], own])))
            plan = _Continuing(Packed(lengths, inputs.device, ends.tolist()), self._past, order)
            states = torch.cat([self._known[1], model.run(inputs, layout.upload(positions), plan)])
            places = torch.cat([self._known[0], places])
        return states.new_zeros(len(self._gold), states.size(1)).index_put((places,), states)

    def _between(self, firsts: np.ndarray, ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A stretch of each episode: as places in the layout, and as positions in the episode."""
        positions = np.concatenate([*map(np.arange, firsts, ends)])
        return positions + np.repeat(self._starts, ends - firsts), positions


@dataclass(frozen=True)
class _Keeping:
    whole: Packed
    past: _KeysAndValues

    def attend(self, layer: int, kernel: Kernel, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        self.past.setdefault(layer, (key, value))  # gradient checkpointing comes by again, outside the graph
        return self.whole.attend(layer, kernel, query, key, value)


@dataclass(frozen=True)
class _Continuing:
    whole: Packed
    past: _KeysAndValues
    order: Tensor  # from the past's positions and then the new ones, to whole sequences

    def attend(self, layer: int, kernel: Kernel, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        pairs = zip(self.past[layer], (key, value), strict=True)
        return self.whole.attend(
            layer, kernel, query, *(torch.cat(one, 2).index_select(2, self.order) for one in pairs)
        )
