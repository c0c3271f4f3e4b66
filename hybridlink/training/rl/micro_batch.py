"""What one learner rank feeds forward at once."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from hybridlink.training.batching import micro_batches
from hybridlink.training.rl.grpo import Sample


def upload(values: Iterable[float], device: torch.device, dtype: torch.dtype = torch.float32) -> Tensor:
    """A blocking copy would make the host wait for all the work that it has queued."""
    return torch.tensor(list(values), dtype=dtype).to(device, non_blocking=True)


class MicroBatch:
    """Its tensors have an entry for each sampled token or exit choice."""

    def __init__(self, samples: Sequence[Sample], real: bool, device: torch.device) -> None:
        self.real = float(real)  # 0 if the rank has no work, and runs only to stay in step with the others
        self.episodes = [sample.episode for sample in samples]
        logprobs = [episode.logprobs for episode in self.episodes]
        self.sampled = upload((value for values in logprobs for value in values), device)
        self.old = self.sampled  # off policy: the learner's own log-probs before the step's first update
        self.episode = upload((index for index, values in enumerate(logprobs) for _ in values), device, torch.long)
        self.advantage = upload((sample.advantage for sample in samples), device)[self.episode]
        self.weight = upload((sample.weight for sample in samples), device)[self.episode]
        self.chunks: list[list[int]] | None = None  # how each latent step reads, if it is to stay readable


def plan(samples: Sequence[Sample], rank: int, ranks: int, max_tokens: int, device: torch.device) -> list[MicroBatch]:
    """This rank's micro-batches. Every rank gets as many."""
    if not samples:
        return []
    lengths = [sample.episode.length for sample in samples]
    shortest = samples[lengths.index(min(lengths))]
    return [
        MicroBatch([samples[index] for index in indices] or [shortest], bool(indices), device)
        for indices in micro_batches(lengths, ranks, max_tokens)[rank]
    ]
