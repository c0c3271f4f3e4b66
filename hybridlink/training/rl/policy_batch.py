"""A policy batch is a learner rank's micro-batch of samples, with the tensors that the policy loss needs."""

import torch

from hybridlink.model.devices import upload
from hybridlink.training.batching import MicroBatch
from hybridlink.training.rl.grpo import Sample


class PolicyBatch:
    """Every tensor has the shape [tokens], with an entry for each sampled token or exit choice."""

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
