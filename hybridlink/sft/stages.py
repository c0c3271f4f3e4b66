"""Running one stage: what it trains, with which loss, and from where it resumes."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from hybridlink.console import log
from hybridlink.data.chunks import condense
from hybridlink.episode import Episode
from hybridlink.errors import RunStopped
from hybridlink.model.hybrid import HybridModel
from hybridlink.model.weights import make_trainable
from hybridlink.run import STATE, step_of
from hybridlink.sft.config import StageName
from hybridlink.sft.examples import plan_updates
from hybridlink.sft.losses import DenseLoss, LinkLoss, Loss, SelfConditionedLoss, TextLoss
from hybridlink.sft.trainer import Job, StageTrainer
from hybridlink.sharding import check_shards

_REMEMBERED_VALUES = 1 << 28  # stage 2 keeps the backbone's states if they fit in 1 GiB


def run_stage(
    model: HybridModel, name: StageName, examples: Sequence[Sequence[Episode]], job: Job, result: Path
) -> None:
    config, run = job.config, job.run
    latest = next(reversed(run.checkpoints(name)), None)
    if latest:
        check_shards(latest, job.ranks if config.deepspeed else 0)
    loss: Loss
    if config.text_only or name == "format_activation":
        loss = TextLoss()
    elif (tokens := config.tokens_per_thought) > 1:
        loss = DenseLoss(tokens, self_conditioned=name == "self_conditioned")
        examples = [condense(episodes, model.codec, tokens) for episodes in examples]
        job = dataclasses.replace(job, heldout=condense(job.heldout, model.codec, tokens))
    elif name == "hybridlink_activation":
        values = sum(episode.latent_steps for episodes in examples for episode in episodes) * model.head.weight.size(1)
        # Sharded ranks must all run the backbone or all skip it, so they remember nothing.
        loss = LinkLoss(remember=not config.deepspeed and values < _REMEMBERED_VALUES)
    else:
        loss = SelfConditionedLoss()
    backbone, link = not isinstance(loss, LinkLoss), not isinstance(loss, TextLoss)
    make_trainable(model, config, backbone=backbone, link=link, sharded=config.deepspeed is not None)

    updates = plan_updates(examples, config, name)
    trainer = StageTrainer(model, loss, updates, name, job)
    if trainer.is_world_process_zero():
        run.rewind(step_of(latest) if latest else 0, name)
    if latest:
        log.info("Resuming from %s", latest)
    trainer.train(resume_from_checkpoint=str(latest / STATE) if latest else None)
    if trainer.state.global_step < len(updates):
        raise RunStopped(f"stopped on request in {name}, step {trainer.state.global_step}; the same command resumes")
    trainer.save_result(result)
    if trainer.is_world_process_zero():
        run.prune(0, name)
    if trainer.is_deepspeed_enabled:
        trainer.model_wrapped.destroy()
    trainer.accelerator.free_memory()
