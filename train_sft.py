"""HybridSFT trains the format, then the link, and then the backbone and the link together."""

import argparse
import functools
import gc
import os
import shutil
import sys
from contextlib import nullcontext

from eval.tasks.task import Task
from hybridlink.config.flags import parse_training
from hybridlink.data.toolbox import build_tools, sandbox_name
from hybridlink.training.run_folder import RunFolder, termination_request
from hybridlink.training.sft import launch
from hybridlink.training.sft.config import SFTConfig
from hybridlink.training.tracking import tracking
from hybridlink.utils.console import log, run_command


def sft(parser: argparse.ArgumentParser, argv: list[str]) -> None:
    """Teach a model to think in latent space and act in text. The same command resumes a run that was stopped."""
    launch.add_launch_arguments(parser)
    args, config = parse_training(SFTConfig, parser, argv)
    if args.dry_run:
        return _dry_run(config, args.gpus or launch.local_processes(args) * args.nnodes, args.card)
    launch.relaunch_if_needed(args, argv, config)
    with launch.process_group() as (rank, ranks):
        train(config, args.overwrite, rank, ranks)


def train(config: SFTConfig, overwrite: bool = False, rank: int = 0, ranks: int = 1) -> None:
    # These are imported here, so that `--help` and a faulty config are answered at once.
    from transformers import set_seed

    from eval.runner.in_memory import validation_scores
    from hybridlink.model.checkpoint import load_model
    from hybridlink.model.devices import training_dtype
    from hybridlink.training.estimate.micro_batches import fit_sft
    from hybridlink.training.sft.examples import prepare
    from hybridlink.training.sft.stages import TEACHER, run_stage
    from hybridlink.training.sft.trainer import Job

    with launch.rank_zero_first(rank):  # Rank 0 fills the cache, which the others map.
        data = prepare(config)
    generate = None
    sandbox = sandbox_name(build_tools({"python"} & {*data.agent_config.tools}, config))
    if config.validation and config.validation.generate:
        build_tools(data.agent_config.tools, config)  # A missing tool is refused now, not at the first validation.
        task = Task("validation", config.validation.data.scorer, config.validation.data.problems())
        generate = functools.partial(validation_scores, config, task)

    run = RunFolder(config.output)
    with (
        run.claim("sft", config, overwrite, sandbox) if rank == 0 else nullcontext(),
        tracking(config, run, rank) as tracker,
        termination_request() as terminate,
    ):
        launch.barrier()
        if run.final.exists():
            log.info("%s is finished. Pass --overwrite to train it again.", run.path)
            return
        deepspeed = launch.deepspeed_of(config, ranks)
        job = Job(fit_sft(config, ranks, deepspeed), run, generate, terminate, ranks, tracker, rank, deepspeed)
        *earlier, last = config.schedule()
        results = {name: run.path / "stages" / name for name in earlier} | {last: run.final}
        start = config.model
        for name, result in results.items():
            if not result.exists():
                set_seed(config.seed)
                model = load_model(start, dtype=training_dtype(config.cpu_bf16), new_link=True)
                run_stage(model, name, data, job, result)
                del model
                gc.collect()
            start = os.fspath(result)
        if rank == 0:
            shutil.rmtree(run.path / "stages" / TEACHER, ignore_errors=True)
    log.info("Saved %s", run.final)


def _dry_run(config: SFTConfig, gpus: int, card: str | None) -> None:
    from hybridlink.training.estimate.sft import plan_sft
    from hybridlink.training.sft.examples import plan_updates, prepare

    data = prepare(config)
    stages = {name: plan_updates(data.for_stage(name).examples, config, name).lengths() for name in config.schedule()}
    for name, updates in stages.items():
        print(f"{name}: {len(updates)} updates, {sum(map(sum, updates)):,} tokens")
    print(plan_sft(config, stages, gpus, card))


if __name__ == "__main__":
    run_command(sft, "train_sft.py", sys.argv[1:])
