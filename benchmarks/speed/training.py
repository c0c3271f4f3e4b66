"""These functions time SFT's first stage beside TRL's stock `SFTTrainer`, and the passes of an RL update."""

import random
import threading
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import trl
from datasets import Dataset
from transformers import AutoModelForCausalLM, PrinterCallback, TrainerCallback

from benchmarks.speed.jobs import words
from benchmarks.speed.measuring import Work, now
from hybridlink.episode import Episode, Prompt
from hybridlink.model.checkpoint import load_model
from hybridlink.model.devices import pick_device, pick_dtype
from hybridlink.model.hybrid import HybridModel
from hybridlink.model.renderer import Renderer
from hybridlink.model.weights import make_trainable
from hybridlink.training.run_folder import RunFolder
from hybridlink.training.sft.config import SFTConfig
from hybridlink.training.sft.losses import TextLoss
from hybridlink.training.sft.trainer import Job, StageTrainer

BATCH = 8


def examples(renderer: Renderer, updates: int) -> list[Episode]:
    rng = random.Random(0)
    return [
        Episode(
            [
                Prompt(words(renderer, rng, rng.randint(30, 70)), ""),
                renderer.text(words(renderer, rng, rng.randint(20, 90))),
            ]
        )
        for _ in range(updates * BATCH)
    ]


def ours(folder: Path, episodes: list[Episode]) -> Work:
    with TemporaryDirectory() as output:
        values = {"model": str(folder), "output": output, "data": "unused", "gradient_checkpointing": False}
        config = SFTConfig.model_validate(values | {"batch_size": BATCH, "micro_batch_size": BATCH})
        model = load_model(folder)
        make_trainable(model, config, backbone=True, link=False, sharded=False)
        updates = [episodes[start : start + BATCH] for start in range(0, len(episodes), BATCH)]
        job = Job(config, RunFolder(config.output), None, threading.Event(), 1)
        return _timed(StageTrainer(model, TextLoss(), updates, [], "format_activation", job), episodes)


def stock(folder: Path, renderer: Renderer, episodes: list[Episode], **settings: Any) -> Work:
    """TRL runs with the fused optimizer and no gradient checkpointing. `settings` say how it deals with padding."""
    device, rows = pick_device(), []
    for episode in episodes:
        prompt, reply = (segment.ids for segment in episode.segments)
        rows.append({"input_ids": prompt + reply, "completion_mask": [0] * len(prompt) + [1] * len(reply)})
    with TemporaryDirectory() as output:
        arguments = trl.SFTConfig(
            output,
            num_train_epochs=1,
            completion_only_loss=True,
            gradient_checkpointing=False,
            optim="adamw_torch_fused",
            bf16=pick_dtype(device) == torch.bfloat16,
            use_cpu=device.type == "cpu",
            save_strategy="no",
            disable_tqdm=True,
            report_to=[],
            **{"per_device_train_batch_size": BATCH} | settings,
        )
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        trainer = trl.SFTTrainer(
            model, arguments, train_dataset=Dataset.from_list(rows), processing_class=renderer.tokenizer
        )
        trainer.remove_callback(PrinterCallback)
        return _timed(trainer, episodes)


def group(renderer: Renderer, prompt: list[int], result: str, samples: int) -> list[Episode]:
    """Return episodes of one prompt, each with three stretches of text around two results."""
    rng, observation = random.Random(0), renderer.observation(result, "python")
    texts = [[renderer.text(words(renderer, rng, 34)) for _ in range(3)] for _ in range(samples)]
    return [Episode([Prompt(prompt, ""), a, observation, b, observation, c]) for a, b, c in texts]


def replay(model: HybridModel, batches: list[list[Episode]]) -> Work:
    """Run the forward and backward passes. Only the episodes of one batch can share their prompt."""
    for batch in batches:
        model.replay(model.lay_out(batch), 1).sum().backward()
    model.zero_grad()
    return Work(sum(episode.length for batch in batches for episode in batch))


def _timed(trainer: Any, episodes: list[Episode]) -> Work:
    times: list[float] = []

    class Clock(TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            times.append(now())

        on_step_end = on_step_begin

    trainer.add_callback(Clock())
    trainer.train()
    return Work(sum(episode.length for episode in episodes), seconds=times[-1] - times[0])
