"""These helpers set up small SFT runs, and compute losses with their gradients."""

import os
import signal

import pytest
import torch

from hybridlink.errors import RunStopped
from hybridlink.model.weights import trainable
from hybridlink.training.sft.config import SFTConfig
from hybridlink.training.sft.trainer import StageTrainer
from tests.support.tiny import read_lines
from train_sft import train

STAGES = ("format_activation", "hybridlink_activation", "self_conditioned")
METRICS = ("tokens_per_second", "mfu", "peak_memory_gib")  # These differ between two runs of one seed.
NO_SPAN = {"question": "Q", "rounds": [{"assistant": "7"}]}


def settings(base, data, output, **changes):
    stages = {name: {"epochs": 2, "lr": 1e-3} for name in STAGES}
    values = {"model": str(base), "data": str(data), "output": output, "batch_size": 4, "micro_batch_size": 4}
    return SFTConfig(**values | {"stages": stages, "system_prompt": "Be brief.", "span": {"min_steps": 2}} | changes)


def seeded_metrics(run):
    """Return a run's metrics, without those of speed and memory."""
    return [{key: row[key] for key in row if key not in METRICS} for row in read_lines(run / "metrics.jsonl")]


def total(loss, model, episodes):
    return sum(value / max(count, 1) for value, count in zip(loss(model, episodes), loss.counts(episodes), strict=True))


def gradients(value, model):
    return torch.autograd.grad(value, list(trainable(model).values()), materialize_grads=True)


def terminated(config, stage, step):
    """Train until a SIGTERM arrives in that update."""
    run = StageTrainer.training_step

    def signalling(self, *arguments):
        if (self.stage, self.state.global_step + 1) == (stage, step):
            os.kill(os.getpid(), signal.SIGTERM)
        return run(self, *arguments)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(RunStopped, match="stopped on request") as stop:
        patch.setattr(StageTrainer, "training_step", signalling)
        train(config)
    return str(stop.value)
