"""This module runs one stage: it chooses what trains and with which loss, and from where the stage resumes."""

import itertools
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import torch

from hybridlink.errors import RunStopped
from hybridlink.model.hybrid import HybridModel
from hybridlink.model.rehearsal import rehearse_checkpoint
from hybridlink.model.weights import make_trainable
from hybridlink.training.compiling import compile_model
from hybridlink.training.integrity import STATE
from hybridlink.training.resharding import resumable
from hybridlink.training.run_folder import step_of
from hybridlink.training.sft import launch
from hybridlink.training.sft.config import StageName
from hybridlink.training.sft.examples import Data, plan_updates
from hybridlink.training.sft.lookahead_losses import DraftLoss, MergeLoss
from hybridlink.training.sft.losses import JointLoss, LinkLoss, Loss, PauseLoss, TextLoss
from hybridlink.training.sft.teacher import Teacher
from hybridlink.training.sft.trainer import Job, StageTrainer
from hybridlink.training.sharding import zero_stage
from hybridlink.utils.console import log

TEACHER = "teacher"  # This folder of a run's `stages/` holds the frozen backbone's results until the run ends.
_REMEMBERED_VALUES = 1 << 29  # The paper link's own stage keeps the backbone's states if they fit in 2 GiB.
_SAMPLED_ROWS = 64  # A new lookahead link takes its statistics from the states of this many rows.


def run_stage(model: HybridModel, name: StageName, data: Data, job: Job, result: Path) -> None:
    """Train `model`, as the stage before left it, and save it as `result`."""
    config, run = job.config, job.run
    assert model.agent_config is not None
    old_link = model.link
    model.adopt(data.config_after(name, model.agent_config))
    data = data.for_stage(name)
    if config.link == "lookahead" and name != "format_activation":
        loss = _lookahead_loss(model, name, data, job, is_new=model.link is not old_link)
    else:
        loss = _loss(name, data, job, model.head.weight.size(1))
    _choose_trainable(model, name, job)
    rehearse_checkpoint(model)
    compile_model(model, config.compile, zero_stage(job.deepspeed) == 3)

    updates, heldout = plan_updates(data.examples, config, name), [*itertools.chain(*data.heldout)]
    latest = next(reversed(run.checkpoints(name)), None)
    with ExitStack() as stack:
        with launch.rank_zero_first(job.rank):
            state, deepspeed = stack.enter_context(resumable(latest, job.deepspeed, job.ranks))
        trainer = StageTrainer(model, loss, updates, heldout, name, replace(job, deepspeed=deepspeed))
        done = step_of(latest) if latest else 0
        if job.rank == 0:
            run.rewind(done, name)
        if latest:
            log.info("Resuming from %s", latest)
            validated = {
                row["step"] for row in run.read("metrics.jsonl") if row["stage"] == name and "eval_loss" in row
            }
            trainer.args.eval_on_start = trainer.validates_at(done) and done not in validated
        trainer.train(resume_from_checkpoint=str(state / STATE) if state else None)
    if trainer.stopped:
        raise RunStopped(f"stopped on request in {name}, step {trainer.state.global_step}; the same command resumes")
    trainer.save_result(result)
    if job.rank == 0:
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


def _choose_trainable(model: HybridModel, name: StageName, job: Job) -> None:
    config = job.config
    link = name != "format_activation" and not (config.text_only and config.link == "paper")
    backbone = not config.trains_link_alone(name)
    make_trainable(model, config, backbone=backbone, link=link, sharded=job.deepspeed is not None)
    _freeze_other_modalities(model)
    if model.lookahead:
        model.lookahead.train_parts(drafter=link, merger=link and backbone)
    elif link and config.pause_tokens:
        start = model.embed(torch.tensor([model.renderer.latent], device=model.device))[0].detach()
        model.paper_link.train_as_pause(start)


def _loss(name: StageName, data: Data, job: Job, hidden_size: int) -> Loss:
    config = job.config
    if name == "format_activation" or config.text_only:
        return TextLoss()
    if config.pause_tokens:
        return PauseLoss()
    if not config.trains_link_alone(name):
        rounds = config.stages.self_conditioned.rounds if name == "self_conditioned" else 0
        return JointLoss(config.tokens_per_thought, rounds)
    limit, rows = config.schedule()[name].limit, sum(map(len, data.examples))
    steps = sum(sum(map(sum, part.span_steps)) for part in data.examples) * min(1, (limit or rows) / rows)
    # Sharded ranks must all run the backbone or all skip it, so they remember nothing.
    return LinkLoss(remember=job.deepspeed is None and steps * hidden_size < _REMEMBERED_VALUES)


def _lookahead_loss(model: HybridModel, name: StageName, data: Data, job: Job, is_new: bool) -> Loss:
    """Both lookahead stages start from the same backbone, so whichever comes first has it read the rows of both."""
    assert model.lookahead is not None
    text = data.for_stage("hybridlink_activation")
    plans = [
        plan_updates(text.examples, job.config, stage) for stage in job.config.schedule().keys() - {"format_activation"}
    ]
    drawn = sorted({draw for plan in plans for update in plan.draws for draw in update})
    rows = [(text.examples[source], row) for source, row in drawn]
    rows += [(part, row) for part in text.heldout for row in range(len(part))]
    teacher = Teacher(model, data.untrained_anchors, job.run.path / "stages" / TEACHER)
    teacher.read(model, rows, job.terminate)
    if is_new:
        sample = [examples[row] for examples, row in rows[:: max(1, len(rows) // _SAMPLED_ROWS)]]
        model.lookahead.initialise(model.embedder, teacher.lesson(sample, model.device).states)
    if name == "self_conditioned":
        return MergeLoss(teacher, job.config.stages.self_conditioned.hard_labels)
    return DraftLoss(teacher, sum(map(torch.numel, model.lookahead.parameters())))
