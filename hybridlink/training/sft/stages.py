"""Running one stage: what it trains, with which loss, and from where it resumes."""

import itertools
import shutil
from pathlib import Path

import torch

from hybridlink.errors import RunStopped
from hybridlink.model.hybrid import HybridModel
from hybridlink.model.weights import make_trainable
from hybridlink.training.compiling import compile_model
from hybridlink.training.integrity import STATE
from hybridlink.training.resharding import load_universal, needs_resharding, to_universal, universal_folder
from hybridlink.training.run_folder import step_of
from hybridlink.training.sft import launch
from hybridlink.training.sft.config import SFTConfig, StageName
from hybridlink.training.sft.examples import Data, plan_updates
from hybridlink.training.sft.losses import (
    DenseLoss,
    LinkLoss,
    Loss,
    PauseLoss,
    RefitLoss,
    TextLoss,
    self_conditioned_loss,
)
from hybridlink.training.sft.rechunking import RULES, by_rule
from hybridlink.training.sft.self_distillation import SelfDistillationLoss
from hybridlink.training.sft.surprisal import by_surprisal
from hybridlink.training.sft.trainer import Job, StageTrainer
from hybridlink.training.sharding import read_deepspeed_config, shards_weights
from hybridlink.utils.console import log

_REMEMBERED_VALUES = 1 << 29  # a stage of the link alone keeps the backbone's states if they fit in 2 GiB


def stage_data(model: HybridModel, name: StageName, data: Data, job: Job) -> Data:
    """`model` is the one that the stage starts from."""
    if name != "format_activation" and job.config.chunking == "surprisal":
        data = by_surprisal(data, model, job.config, job.run.path / "stages", job.terminate)
    elif name != "format_activation" and job.config.chunking in RULES:
        data = by_rule(data, model.renderer, job.config)
    return data.for_stage(name)


def run_stage(model: HybridModel, name: StageName, data: Data, job: Job, result: Path) -> None:
    config, run = job.config, job.run
    latest = next(reversed(run.checkpoints(name)), None)
    deepspeed = read_deepspeed_config(config.deepspeed) if config.deepspeed else None
    state = latest
    if latest and needs_resharding(latest, deepspeed, job.ranks):
        assert deepspeed is not None
        with launch.rank_zero_first(torch.distributed.get_rank()):
            state = universal_folder(latest) if torch.distributed.get_rank() else to_universal(latest)
        deepspeed = load_universal(deepspeed)
    loss = stage_loss(name, data, config, model.head.weight.size(1))
    backbone, link = not isinstance(loss, LinkLoss), not isinstance(loss, TextLoss)
    make_trainable(model, config, backbone=backbone, link=link, sharded=config.deepspeed is not None)
    _freeze_other_modalities(model)
    if isinstance(loss, PauseLoss):
        assert model.link is not None
        model.link.train_as_pause(model.embed(torch.tensor([model.renderer.latent], device=model.device))[0].detach())
    if config.compile:
        compile_model(model, shards_weights(config.deepspeed))

    updates = plan_updates(data.examples, config, name)
    trainer = StageTrainer(model, loss, updates, [*itertools.chain(*data.heldout)], name, job, deepspeed)
    if trainer.is_world_process_zero():
        run.rewind(step_of(latest) if latest else 0, name)
    if latest:
        log.info("Resuming from %s", latest)
        validated = {row["step"] for row in run.read("metrics.jsonl") if row["stage"] == name and "eval_loss" in row}
        trainer.args.eval_on_start = trainer.validates_at(step_of(latest)) and step_of(latest) not in validated
    trainer.train(resume_from_checkpoint=str(state / STATE) if state else None)
    if state and state != latest and trainer.is_world_process_zero():
        shutil.rmtree(state)
    if trainer.stopped:
        raise RunStopped(f"stopped on request in {name}, step {trainer.state.global_step}; the same command resumes")
    trainer.save_result(result)
    if trainer.is_world_process_zero():
        run.prune(0, name)
    if trainer.is_deepspeed_enabled:
        trainer.model_wrapped.destroy()
    trainer.accelerator.free_memory()
    if result != run.final and trainer.asked_to_stop():
        raise RunStopped(f"stopped on request after {name}; the same command resumes")


def _freeze_other_modalities(model: HybridModel) -> None:
    """A vision tower, such as Gemma 3's, gets no gradient from text, and DDP refuses a weight without one."""
    backbone = model.backbone
    if backbone.config.get_text_config() is not backbone.config:
        text = {*backbone.get_decoder().parameters(), *backbone.get_output_embeddings().parameters()}
        for parameter in {*backbone.parameters()} - text:
            parameter.requires_grad_(False)


def stage_loss(name: StageName, data: Data, config: SFTConfig, width: int) -> Loss:
    """`width` is that of a hidden state."""
    tokens, last = data.agent_config.tokens_per_thought, config.stages.self_conditioned
    if name == "format_activation" or config.text_only:
        return TextLoss(shares_prefixes=config.share_prefixes or data.agent_config.format == "chat")
    if config.pause_tokens:
        return PauseLoss(config.share_prefixes)
    if name == "self_conditioned":
        student = self_conditioned_loss(tokens, last.rounds)
        return SelfDistillationLoss(student, last.self_distillation) if last.self_distillation else student
    if not config.trains_link_alone(name):
        return DenseLoss(tokens, self_conditioned=False, shares_prefixes=config.share_prefixes)
    limit, rows = config.schedule()[name].limit, sum(map(len, data.examples[: len(config.data)]))
    values = sum(sum(part.latent_steps) for part in data.examples) * width * min(1, (limit or rows) / rows)
    # Sharded ranks must all run the backbone or all skip it, so they remember nothing.
    remember = config.deepspeed is None and values < _REMEMBERED_VALUES
    return RefitLoss(tokens, remember) if tokens > 1 else LinkLoss(remember)
