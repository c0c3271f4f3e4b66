"""This is the one way from episodes to model input, for SFT, RL replay and generation alike."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

import numpy as np
import torch
from torch import Tensor

from hybridlink.episode import Episode, Text, Thought
from hybridlink.model.devices import upload


class Slot(IntEnum):
    """A slot says what fills a position."""

    GIVEN = 0  # The token is from a prompt or from a tool's result.
    CHOSEN = 1  # The model chooses the token.
    THOUGHT = 2  # This is a latent step, or the gold token that it stands for.
    EXIT = 3  # The token is `</latent>`.


@dataclass(frozen=True)
class Layout:
    """A layout holds episodes end to end without padding. The first four tensors have the shape [positions]."""

    ids: Tensor  # An id is -1 where a recorded vector goes, and a chunk's first token where a gold chunk goes.
    slots: Tensor
    logit_mask: Tensor
    sampled: Tensor  # This is true where the model chose a token, or chose between a step and the exit.
    latents: Tensor | None  # These are the recorded vectors [steps, hidden].
    chunks: list[list[int]]  # These are the tokens of each step, for thoughts that have tokens.
    lengths: list[int]
    # The host has its own copies, so that finding positions does not make it wait for the device.
    host_ids: np.ndarray
    host_slots: np.ndarray
    host_sampled: np.ndarray

    def where(self, *kinds: Slot) -> Tensor:
        """Return the positions of these kinds. The state that predicts position p is at p - 1, in the same episode."""
        return self.upload(np.flatnonzero(np.isin(self.host_slots, kinds)))

    def in_spans(self, kind: Slot) -> Tensor:
        """Return the entries of `where(THOUGHT, EXIT)` that are of this kind."""
        return self.upload(np.flatnonzero(self.host_slots[self.host_slots >= Slot.THOUGHT] == kind))

    def upload(self, values: np.ndarray) -> Tensor:
        return upload(values, self.ids.device)

    def through_spans(self) -> tuple["Layout", Tensor]:
        """Cut each episode after its last span. Return that layout, and where its positions are in this one.

        An episode without a span keeps one position, so that every rank runs the backbone.
        """
        starts = np.cumsum(self.lengths) - self.lengths
        in_span = np.split(self.host_slots >= Slot.THOUGHT, starts[1:])
        lengths = [int(np.flatnonzero(own).max(initial=0)) + 1 for own in in_span]
        rows = np.concatenate([start + np.arange(size) for start, size in zip(starts, lengths, strict=True)])
        kept = self.upload(rows)
        on_device = (self.ids[kept], self.slots[kept], self.logit_mask[kept], self.sampled[kept])
        on_host = (self.host_ids[rows], self.host_slots[rows], self.host_sampled[rows])
        return Layout(*on_device, self.latents, self.chunks, lengths, *on_host), kept

    def first_occurrences(self, thoughts_differ: bool = False) -> np.ndarray:
        """For each position, return the first one that follows the same tokens, and so has the same state."""
        ids = np.where(self.host_slots == Slot.THOUGHT, -1, self.host_ids) if thoughts_differ else self.host_ids
        seen: dict[tuple[int, int], int] = {}  # The key is the position before and the token.
        firsts: list[int] = []
        for sequence in np.split(ids, np.cumsum(self.lengths)[:-1]):
            first = -1
            for token in sequence.tolist():
                first = len(firsts) if token < 0 else seen.setdefault((first, token), len(firsts))
                firsts.append(first)
        return np.array(firsts)


def lay_out(episodes: Sequence[Episode], end_latent: int, device: torch.device | str = "cpu") -> Layout:
    ids: list[int] = []
    slots: list[int] = []
    logit_mask: list[int] = []
    sampled: list[bool] = []
    latents: list[Tensor] = []
    chunks: list[list[int]] = []
    lengths: list[int] = []
    for episode in episodes:
        start = len(ids)
        for segment in episode.segments:
            if isinstance(segment, Thought):
                chunks += (own := segment.chunk_ids)
                ids += [chunk[0] for chunk in own] if segment.latents is None else [-1] * segment.steps
                ids += [end_latent] * segment.closed
                logit_mask += segment.logit_mask
                slots += [Slot.THOUGHT] * segment.steps + [Slot.EXIT] * segment.closed
                choices = len(segment.logprobs)  # These are the last steps, as the first `min_steps` may be no choice.
                sampled += [False] * (segment.steps + (segment.exit == "anchor") - choices) + [True] * choices
                if segment.latents is not None:
                    latents.append(segment.latents)
            elif isinstance(segment, Text):
                ids += segment.ids
                slots += [Slot.CHOSEN] * len(segment.ids)
                sampled += [True] * len(segment.ids)
                logit_mask += segment.logit_mask
            else:
                ids += segment.ids
                slots += [Slot.GIVEN] * len(segment.ids)
            logit_mask += [0] * (len(ids) - len(logit_mask))
            sampled += [False] * (len(ids) - len(sampled))
        lengths.append(len(ids) - start)
    table = np.array([ids, slots, logit_mask, sampled], dtype=np.int64)
    columns = torch.from_numpy(table).to(device, non_blocking=True)
    vectors = torch.cat(latents).to(device, non_blocking=torch.device(device).type != "cpu") if latents else None
    return Layout(columns[0], columns[1], columns[2], columns[3].bool(), vectors, chunks, lengths, *table[[0, 1, 3]])
