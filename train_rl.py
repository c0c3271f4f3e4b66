"""HybridRL: roll out, reward, update, sync, save."""

from __future__ import annotations

import argparse
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor, wait
from statistics import fmean
from typing import TYPE_CHECKING

from hybridlink.config.loader import load_config, training_arguments
from hybridlink.errors import RunStopped
from hybridlink.training.rl.config import RLConfig
from hybridlink.training.rl.prompts import PromptStream
from hybridlink.training.run_folder import STATE, RunFolder, step_of, termination_request
from hybridlink.training.tracking import trackers
from hybridlink.utils.console import log, progress, run_command
from hybridlink.utils.files import new_folder, read_json, write_json
from rewards.groups import Group, score_group, step_metrics
from rewards.plugins import check_functions

if TYPE_CHECKING:  # these need torch, and `--help` and a faulty config should be answered at once
    from hybridlink.training.rl.setup import Setup
    from rollout.distributed.cluster import Cluster

_PROGRESS = "progress.json"


def rl(parser: argparse.ArgumentParser, argv: list[str]) -> None:
    """Improve a HybridSFT checkpoint with GRPO. The same command resumes a run that was stopped."""
    training_arguments(parser)
    args, flags = parser.parse_known_args(argv)
    config = load_config(RLConfig, args.config, flags)
    if args.dry_run:
        return _dry_run(config)
    train(config, args.overwrite)


def train(config: RLConfig, overwrite: bool = False) -> None:
    setup = _prepare(config, weights=True)
    if not (config.ray_address or os.environ.get("RAY_ADDRESS")):
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # on any system: our own Ray stays on loopback
    from rollout.distributed.cluster import connect

    run = RunFolder(config.output)
    with run.claim("rl", config, overwrite, setup.sandbox):
        if run.final.exists():
            log.info("%s is finished. Pass --overwrite to train it again.", run.path)
            return
        latest = next(reversed(run.checkpoints()), None)
        done, drawn = (step_of(latest), read_json(latest / STATE / _PROGRESS)["prompts"]) if latest else (0, 0)
        if latest:
            log.info("Resuming from %s", latest)
        run.rewind(done)
        with connect(config, setup.folder, setup.agent_config, latest) as cluster:
            _loop(config, setup, run, cluster, PromptStream(config, setup.problems, drawn), done)
            with new_folder(run.final) as folder:
                cluster.save(folder)
    log.info("Saved %s", run.final)


def _loop(config: RLConfig, setup: Setup, run: RunFolder, cluster: Cluster, prompts: PromptStream, done: int) -> None:
    with (
        termination_request() as terminate,
        trackers(config.report_to, run.path) as report,
        ThreadPoolExecutor(1) as background,
        progress("rl", config.steps, done=done) as bar,
    ):
        ahead = None
        for step in range(done + 1, config.steps + 1):
            started, last = time.perf_counter(), step == config.steps

            groups = ahead.result() if ahead else _collect(config, setup, cluster, prompts)
            drawn, rolled_out = prompts.drawn, time.perf_counter()
            if not any(group.judged for group in groups):
                log.warning("Step %d: every group was dropped; metrics.jsonl counts the causes.", step)
            if config.rollout.overlap and not last:
                ahead = background.submit(_collect, config, setup, cluster, prompts)

            cluster.sleep_workers()
            used = [group.samples() for group in groups if (group.has_advantage if config.refill else group.judged)]
            metrics = step_metrics(groups) | cluster.on_learners("update", used)
            if ahead:
                wait([ahead])  # no episode is to span two sets of weights
            cluster.sync_weights()
            metrics |= {"rollout_seconds": rolled_out - started, "seconds": time.perf_counter() - started}
            metrics["replaced_workers"] = cluster.replaced_workers

            if config.validation and (last or step % config.validation.every == 0):
                metrics |= _validate(setup, run, cluster, step)
            run.append("metrics.jsonl", [{"step": step, **metrics}])
            run.append("samples.jsonl", ({"step": step, **record} for record in groups[0].records()))
            report(step, metrics)
            bar.set_postfix({key: f"{metrics[key]:.3g}" for key in ("reward", "logprob_gap") if key in metrics}, False)
            bar.update()

            stop = terminate.is_set() and not last
            if stop or (step % config.save_every == 0 and not last):
                with new_folder(run.checkpoint(step)) as folder:
                    cluster.save(folder, with_state=True)
                    write_json(folder / STATE / _PROGRESS, {"prompts": drawn})
                run.prune(config.keep_last)
            if stop:
                raise RunStopped(f"stopped on request after step {step}; the same command resumes")


def _collect(config: RLConfig, setup: Setup, cluster: Cluster, prompts: PromptStream) -> list[Group]:
    """A step's scored groups. With `refill`, new prompts stand in for the groups that teach nothing."""
    groups: list[Group] = []
    for _ in range(1 + config.refill):
        if assignments := prompts.draw(config.prompts_per_step - sum(group.has_advantage for group in groups)):
            rollouts = zip(assignments, cluster.roll_out(assignments, config.temperature), strict=True)
            groups += [
                score_group(assignment, episodes, setup.reward, setup.reward_functions)
                for assignment, episodes in rollouts
            ]
    return groups


def _validate(setup: Setup, run: RunFolder, cluster: Cluster, step: int) -> dict[str, float]:
    from eval.runner.in_memory import judge

    rollouts = zip(setup.heldout_problems, cluster.roll_out(setup.heldout_problems, temperature=0), strict=True)
    accuracy = fmean(judge(one.problem, episode, one.scorer).score for one, (episode,) in rollouts)
    metrics = {"eval_accuracy": accuracy}
    if setup.heldout_episodes:
        metrics["eval_loss"] = cluster.on_learners("heldout_loss", setup.heldout_episodes)
    if run.is_best(accuracy):
        with new_folder(run.best) as folder:
            cluster.save(folder)
            run.note_validation(folder, step, accuracy)
    return metrics


def _prepare(config: RLConfig, weights: bool) -> Setup:
    from hybridlink.training.rl.setup import prepare
    from rollout.backends.vllm.host import require_vllm

    if config.rollout.backend != "hf" and weights:
        require_vllm(config.rollout.backend)
    setup = prepare(config, weights)
    check_functions(setup.reward_functions)
    return setup


def _dry_run(config: RLConfig) -> None:
    import torch

    from hybridlink.training.estimate import rl_memory
    from rollout.distributed.placement import plan_placement

    setup = _prepare(config, weights=False)
    shape = plan_placement(config, 0 if config.learners else torch.cuda.device_count())
    print(f"{sum(map(len, setup.problems)):,} problems; {config.steps * config.prompts_per_step:,} will be drawn")
    print(f"{len(shape.learners)} learners and {len(shape.workers)} rollout workers on {sum(shape.bundles)} devices")
    print(rl_memory(config, len(shape.learners)))


if __name__ == "__main__":
    run_command(rl, "train_rl.py", sys.argv[1:])
