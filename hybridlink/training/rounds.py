"""HybridSFT and HybridRL compute the paper's latent steps in parallel rounds instead of one by one.

A round runs the backbone over the present vectors and applies the link to the state before each. After k rounds the
first k vectors of an episode are those that generation gives, and the gradient reaches k steps back. Recorded vectors
are a fixed point of a round, so under the sampler's weights a round changes no value and only adds that gradient.
"""

import itertools
from collections.abc import Sequence

from torch import Tensor

from hybridlink.episode import Episode, Thought
from hybridlink.model.hybrid import HybridModel
from hybridlink.model.layout import Layout, Slot


def think_in_rounds(model: HybridModel, layout: Layout, inputs: Tensor, rounds: int) -> Tensor:
    """Return `inputs` [positions, hidden] with the link's outputs at the latent steps, after `rounds` rounds."""
    front, kept = layout.through_spans()
    steps = front.where(Slot.THOUGHT)
    own = inputs[kept]
    for _ in range(rounds):
        # Without a latent step the result is empty, but it stays in the graph, so all ranks reduce the same weights.
        own = own.index_put((steps,), model.think(model.hidden_of(front, own)[steps - 1]).to(own.dtype))
    return inputs.index_put((kept,), own)


def round_lengths(episodes: Sequence[Episode]) -> list[int]:
    """Return the positions of each episode that a round computes."""
    fronts = (itertools.dropwhile(lambda part: not isinstance(part, Thought), each.segments[::-1]) for each in episodes)
    return [max(Episode([*segments]).length, 1) for segments in fronts]
