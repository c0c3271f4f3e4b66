"""The one way from episodes to model input, for SFT, RL replay and generation alike."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

import torch
from torch import Tensor

from hybridlink.episode import Episode, Text, Thought


class Slot(IntEnum):
    """What fills a position."""

    GIVEN = 0  # prompt or tool result
    CHOSEN = 1  # a token that the model chooses
    THOUGHT = 2  # a latent step, or the gold token that it stands for
    EXIT = 3  # `</latent>`


@dataclass(frozen=True)
class Layout:
    """Episodes laid end to end without padding. All tensors but `latents` have one entry per position."""

    ids: Tensor  # -1 where a recorded vector goes
    slots: Tensor
    bans: Tensor
    logprobs: Tensor
    latents: Tensor | None  # the recorded vectors, in order
    lengths: list[int]

    def where(self, *kinds: Slot) -> Tensor:
        """Positions of these kinds. The state that predicts position p is at p - 1: no episode starts with one."""
        return torch.isin(self.slots, torch.tensor(kinds, device=self.slots.device)).nonzero().squeeze(1)


def lay_out(episodes: Sequence[Episode], end_latent: int, device: torch.device | str = "cpu") -> Layout:
    ids: list[int] = []
    slots: list[int] = []
    bans: list[int] = []
    logprobs: list[float] = []
    latents: list[Tensor] = []
    for episode in episodes:
        for segment in episode.segments:
            if isinstance(segment, Thought):
                ids += (segment.gold_ids or [-1] * segment.steps) + [end_latent] * segment.closed
                slots += [Slot.THOUGHT] * segment.steps + [Slot.EXIT] * segment.closed
                if segment.latents is not None:
                    latents.append(segment.latents)
            else:
                ids += segment.ids
                slots += [Slot.CHOSEN if isinstance(segment, Text) else Slot.GIVEN] * len(segment.ids)
            if isinstance(segment, Text):
                bans += segment.bans
                logprobs += segment.logprobs
            bans += [0] * (len(ids) - len(bans))
            logprobs += [0.0] * (len(ids) - len(logprobs))
    return Layout(
        ids=torch.tensor(ids, device=device),
        slots=torch.tensor(slots, device=device),
        bans=torch.tensor(bans, device=device),
        logprobs=torch.tensor(logprobs, device=device),
        latents=torch.cat(latents).to(device) if latents else None,
        lengths=[episode.length for episode in episodes],
    )
