"""The learner replays a micro-batch of episodes here, and computes the lookahead link's loss on their states."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from hybridlink.episode import Episode
from hybridlink.model.devices import upload
from hybridlink.model.hybrid import HybridModel
from hybridlink.model.layout import Layout, Slot
from hybridlink.training.batching import MicroBatch
from hybridlink.training.lookahead import Written, chunk_offsets, cut, link_loss, token_states
from hybridlink.training.rl.losses import Sample
from hybridlink.training.rounds import think_in_rounds


class Replay(NamedTuple):
    layout: Layout  # With rounds, its `latents` are the recomputed vectors.
    hidden: Tensor  # [positions, hidden]


def replay(model: HybridModel, episodes: Sequence[Episode], temperature: float, rounds: int) -> Tensor:
    """Return the log-probs [tokens] of all that was sampled."""
    layout, hidden = replay_states(model, episodes, rounds)
    return model.replay(layout, temperature, hidden)


def replay_states(model: HybridModel, episodes: Sequence[Episode], rounds: int) -> Replay:
    """With `rounds`, the paper's latent vectors are computed again, so that the gradient passes through them."""
    layout = model.lay_out(episodes)
    if rounds:
        inputs = think_in_rounds(model, layout, model.embed(layout.ids, layout.latents), rounds)
        layout = replace(layout, latents=inputs[layout.where(Slot.THOUGHT)])
    return Replay(layout, model.replay_states(layout))


def following_loss(model: HybridModel, episodes: Sequence[Episode], replayed: Replay) -> Tensor:
    """Return the lookahead link's summed cross-entropy on the tokens that the policy sampled.

    The link's own tokens are no targets, since they would only confirm it. The backbone gets no gradient from this.
    """
    written = Written.of(model, episodes)
    merged = chunk_offsets(model, written.joins)
    states = token_states(replayed.layout, replayed.hidden.detach(), written, merged)
    offsets = torch.where(written.in_thought, merged, cut(model, written, states, merged, 0.0))
    return link_loss(model, written, states, offsets, written.ids[:, None], ~written.joins[:, None])


class PolicyBatch:
    """This is a rank's micro-batch of samples. Each tensor is [tokens], for every sampled token or exit choice."""

    def __init__(self, batch: MicroBatch[Sample], device: torch.device) -> None:
        samples, self.weight = batch
        self.episodes = [sample.episode for sample in samples]
        logprobs = [episode.logprobs for episode in self.episodes]
        self.rollout_logprobs = upload((value for values in logprobs for value in values), device, torch.float32)
        # Off policy, the learner replaces these with its own log-probs before the step's first update.
        self.old_logprobs = self.rollout_logprobs
        self.episode_index = upload((row for row, values in enumerate(logprobs) for _ in values), device, torch.long)
        self.advantages = upload((sample.advantage for sample in samples), device, torch.float32)[self.episode_index]
        self.token_weights = upload((sample.weight for sample in samples), device, torch.float32)[self.episode_index]
        self.readings: list[list[int]] | None = None  # The readability term keeps each latent step near its reading.
