"""HybridRL: roll out, reward, update, sync, save."""

from __future__ import annotations

import argparse
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from statistics import fmean
from typing import TYPE_CHECKING

from hybridlink.config.flags import list_keys
from hybridlink.config.loader import load_config, training_arguments
from hybridlink.training.estimate.options import add_machine_arguments, check_machine_arguments
from hybridlink.training.rl.config import RLConfig
from hybridlink.training.rl.losses import policy_loss
from hybridlink.training.rl.progress import Checkpointer, Progress, finished_steps, starting_point, updates_made
from hybridlink.training.rl.prompts import PromptStream
from hybridlink.training.run_folder import RunFolder, termination_request
from hybridlink.training.tracking import trackers
from hybridlink.utils.console import log, progress, run_command
from hybridlink.utils.files import new_folder
from rewards.group_queue import GroupQueue
from rewards.groups import FailureWatch, check_scorers, step_metrics
from rewards.plugins import check_functions
from rewards.pool import RewardPool, check_stop

if TYPE_CHECKING:  # these need torch, and `--help` and a faulty config should be answered at once
    from hybridlink.model.hybrid import AgentConfig
    from hybridlink.training.rl.setup import Setup
    from rollout.distributed.cluster import Cluster


def rl(parser: argparse.ArgumentParser, argv: list[str]) -> None:
    """Improve a HybridSFT checkpoint with GRPO. The same command resumes a run, and more --steps extend it."""
    training_arguments(parser)
    add_machine_arguments(parser)
    list_keys(parser, RLConfig)
    args, flags = parser.parse_known_args(argv)
    check_machine_arguments(args)
    config = load_config(RLConfig, args.config, flags)
    if args.dry_run:
        return _dry_run(config, args.gpus, args.card)
    train(config, args.overwrite)


def train(config: RLConfig, overwrite: bool = False) -> None:
    setup = _prepare(config, weights=True)
    if not (config.ray_address or os.environ.get("RAY_ADDRESS")):
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # on any system: our own Ray stays on loopback
    from rollout.distributed.cluster import connect

    run = RunFolder(config.output)
    with run.claim("rl", config, overwrite, setup.sandbox):
        if finished_steps(run) == config.steps:
            log.info("%s is finished. Pass more --steps to extend it, or --overwrite to train it again.", run.path)
            return
        checkpoint, start = starting_point(run, config.steps)
        with (
            connect(config, setup.folder, setup.agent_config, checkpoint) as cluster,
            closing(RewardPool(setup.reward, setup.reward_functions, policy_loss(config))) as rewards,
            termination_request() as stop,
        ):
            prompts = PromptStream(config, setup.problems, start.prompts)
            queue = GroupQueue(config, prompts, cluster.roll_out, rewards, stop)
            checkpointer = Checkpointer(config, run, cluster.save, start, stop)
            _loop(config, setup, run, cluster, queue, rewards, checkpointer, stop)
            with new_folder(run.final) as folder:
                cluster.save(folder)
    log.info("Saved %s", run.final)
    if not updates_made(run):
        log.warning("This run made no update, so those are the weights it began with: no group's rewards differed.")


def _loop(
    config: RLConfig,
    setup: Setup,
    run: RunFolder,
    cluster: Cluster,
    queue: GroupQueue,
    rewards: RewardPool,
    checkpointer: Checkpointer,
    stop: threading.Event,
) -> None:
    done, watch = checkpointer.done.step, FailureWatch(config.steps)
    with trackers(config.report_to, run.path) as report, progress("rl", config.steps, done=done) as bar:
        for step in range(done + 1, config.steps + 1):
            started, last = time.perf_counter(), step == config.steps
            metrics: dict[str, float] = {}

            # Workers generate and rewards are computed in the background. This waits for the step's share.
            with checkpointer.saving_if_interrupted(), _timed(metrics, "wait_seconds"):
                groups, seconds = queue.take_step(step)
                watch.check(groups, step)
            metrics |= step_metrics(groups, step) | seconds

            with _timed(metrics, "update_seconds"):
                used = [group for group in groups if (group.has_advantage if config.refill else group.samples)]
                metrics |= cluster.update([group.samples for group in used], step)

            with _abandoned_on(stop), _timed(metrics, "sync_seconds"):
                queue.before_sync()
                cluster.sync_weights()
            metrics |= {"seconds": time.perf_counter() - started} | cluster.health()

            if config.validation and (last or step % config.validation.every == 0):
                with _abandoned_on(stop, f"Step {step} is not validated."), _timed(metrics, "validation_seconds"):
                    metrics |= _validate(config, setup, run, cluster, rewards, step, stop)

            run.append("metrics.jsonl", [{"step": step, **metrics}])
            run.append("samples.jsonl", ({"step": step, **record} for record in groups[0].records()))
            report(step, metrics)
            bar.set_postfix({key: f"{metrics[key]:.3g}" for key in ("reward", "logprob_gap") if key in metrics}, False)
            bar.update()
            checkpointer.after_step(Progress(step, queue.taken))


def _validate(
    config: RLConfig, setup: Setup, run: RunFolder, cluster: Cluster, pool: RewardPool, step: int, stop: threading.Event
) -> dict[str, float]:
    """`best/` follows the reward where the user has a part in it. The built-in terms are only a means to accuracy."""
    from eval.runner.in_memory import outcome_of

    check_stop(stop)
    requests = setup.heldout_problems
    groups = [pool.collect(one, stop) for one in [*map(pool.submit, requests, cluster.roll_out(requests, 0))]]
    accuracy = fmean(outcome_of(one.request.problem, one.episodes[0], one.request.scorer).score for one in groups)
    rewards = [reward.total for group in groups for reward in group.rewards if reward]
    metrics = {"eval_accuracy": accuracy, "eval_unscored": len(groups) - len(rewards)}
    if rewards:
        metrics["eval_reward"] = fmean(rewards)
    if setup.heldout_episodes:
        metrics["eval_loss"] = cluster.heldout_loss(setup.heldout_episodes)
    by_reward = bool(config.environment or config.reward.functions)
    reward = metrics.get("eval_reward") if by_reward else None
    if (rewards or not by_reward) and run.is_best(accuracy, reward):
        with new_folder(run.best) as folder:
            cluster.save(folder)
            run.note_validation(folder, step, accuracy, reward)
    return metrics


@contextmanager
def _timed(metrics: dict[str, float], name: str) -> Iterator[None]:
    started = time.perf_counter()
    yield
    metrics[name] = time.perf_counter() - started


@contextmanager
def _abandoned_on(stop: threading.Event, warning: str = "") -> Iterator[None]:
    """After SIGTERM the save comes first. The signal may also have ended processes that the workers need."""
    try:
        yield
    except Exception:
        if not stop.is_set():
            raise
        if warning:
            log.warning(warning)


def _prepare(config: RLConfig, weights: bool, planned: AgentConfig | None = None) -> Setup:
    from hybridlink.training.rl.setup import prepare
    from rollout.backends.vllm.host import require_vllm

    if config.rollout.backend != "hf" and weights:
        require_vllm(config.rollout.backend)
    setup = prepare(config, weights, planned)
    columns = {column for problems in setup.problems for problem in problems for column in problem.row}
    check_functions(setup.reward_functions, columns)
    answered = zip(config.data, setup.problems, strict=True)
    check_scorers(source.scorer for source, problems in answered if any(problem.answers for problem in problems))
    return setup


def _dry_run(config: RLConfig, gpus: int | None, card: str | None) -> None:
    import torch

    from hybridlink.training.estimate.rl import before_sft, plan_rl
    from rollout.distributed.placement import plan_placement

    config, planned = before_sft(config)
    setup = _prepare(config, weights=False, planned=planned)
    plan = plan_placement(config, gpus or (0 if config.learners else torch.cuda.device_count()))
    print(f"{sum(map(len, setup.problems)):,} problems; {config.steps * config.prompts_per_step:,} will be drawn")
    print(f"{len(plan.learners)} learners and {len(plan.workers)} rollout workers on {sum(plan.bundles)} devices")
    print(plan_rl(config, len(plan.learners), len(plan.workers), card))


if __name__ == "__main__":
    run_command(rl, "train_rl.py", sys.argv[1:])
