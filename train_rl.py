"""Each step of HybridRL rolls out groups of episodes, scores them, updates the policy and syncs the weights."""

from __future__ import annotations

import argparse
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from hybridlink.config.flags import parse_training
from hybridlink.training.rl.config import RLConfig
from hybridlink.training.rl.losses import policy_loss
from hybridlink.training.rl.progress import (
    Checkpointer,
    Progress,
    best_step,
    finished_steps,
    starting_point,
    updates_made,
)
from hybridlink.training.run_folder import RunFolder, termination_request
from hybridlink.training.tracking import Tracker, tracking
from hybridlink.utils.console import log, progress, run_command
from hybridlink.utils.files import new_folder, write_jsonl
from rewards.groups import Scorer, check_scorers
from rewards.metrics import FailureWatch, mean_of_all, reward_margin, step_metrics, validation_rewards
from rewards.plugins import check_functions
from rollout.distributed.orchestrator import Orchestrator, Schedule
from rollout.transcript import transcript
from tools.settings import MCP_PREFIX, URL_PREFIXES

if TYPE_CHECKING:  # These need torch, and `--help` and a faulty config should be answered at once.
    from hybridlink.model.agent_config import AgentConfig
    from hybridlink.training.rl.setup import Setup
    from rollout.distributed.cluster import Cluster


def rl(parser: argparse.ArgumentParser, argv: list[str]) -> None:
    """Improve a HybridSFT checkpoint with GRPO. The same command resumes a run, and more --steps extend it."""
    args, config = parse_training(RLConfig, parser, argv)
    if args.dry_run:
        return _dry_run(config, args.gpus, args.card)
    train(config, args.overwrite)


def train(config: RLConfig, overwrite: bool = False) -> None:
    config = _with_fitting_backend(config)
    setup = _prepare(config, weights=True)
    if not (config.ray_address or os.environ.get("RAY_ADDRESS")):
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # Our own Ray then stays on loopback.
    from rollout.distributed.cluster import connect

    run = RunFolder(config.output)
    with run.claim("rl", config, overwrite, setup.sandbox):
        if finished_steps(run) == config.steps:
            log.info("%s is finished. Pass more --steps to extend it, or --overwrite to train it again.", run.path)
            return
        checkpoint, start = starting_point(run, config.steps)
        setup.prompts.draw(start.prompts)  # The finished steps have trained on these.
        staleness = config.rollout.max_staleness
        schedule = Schedule(config.steps, config.prompts_per_step, config.refill, staleness, config.temperature)
        scorer = Scorer(setup.reward, setup.reward_functions, policy_loss(config.learner_settings))
        with (
            connect(config.cluster_settings, setup.folder, setup.agent_config, checkpoint) as cluster,
            tracking(config, run) as tracker,
            termination_request() as stop,
            closing(Orchestrator(schedule, setup.prompts, cluster.roll_out, scorer, stop)) as orchestrator,
        ):
            checkpointer = Checkpointer(run, cluster.save, start, config.keep_last, stop)
            _Loop(config, setup, run, cluster, orchestrator, checkpointer, tracker, stop).train()
            with new_folder(run.final) as folder:
                cluster.save(folder)
    log.info("Saved %s", run.final)
    if not updates_made(run):
        log.warning("This run made no update, so those are the weights it began with: no group's rewards differed.")


@dataclass
class _Loop:
    config: RLConfig
    setup: Setup
    run: RunFolder
    cluster: Cluster
    orchestrator: Orchestrator
    checkpointer: Checkpointer
    tracker: Tracker
    stop: threading.Event

    def train(self) -> None:
        config, done = self.config, self.checkpointer.done.step
        watch = FailureWatch(config.steps)
        self._validate(done)  # This is the starting model, or a checkpoint whose validation was cut short.
        with progress("rl", config.steps, done=done) as bar:
            for step in range(done + 1, config.steps + 1):
                metrics = self._step(step, watch)
                shown: dict[str, str] = {
                    key: f"{metrics[key]:.3g}" for key in ("reward", "logprob_gap") if key in metrics
                }
                bar.set_postfix(shown, refresh=False)
                bar.update()
                self.checkpointer.done = Progress(step, self.orchestrator.prompts_taken)
                if step % config.save_every == 0 or step == config.steps:  # The last is saved so that a run can grow.
                    self.checkpointer.save()
                self._validate(step)

    def _step(self, step: int, watch: FailureWatch) -> dict[str, float]:
        started, metrics = time.perf_counter(), dict[str, float](step=step)

        # Episodes are generated and scored in the background. This waits for the step's share.
        with self.checkpointer.saving_if_interrupted(), _timed(metrics, "wait_seconds"):
            groups, seconds = self.orchestrator.take_step(step)
            watch.check(groups, step)
        metrics |= step_metrics(groups, step) | seconds

        with _timed(metrics, "update_seconds"):
            used = [group for group in groups if (group.has_advantage if self.config.refill else group.samples)]
            metrics |= self.cluster.update([group.samples for group in used], step)

        shown = groups[0].episodes
        try:
            if not self.stop.is_set():
                with _timed(metrics, "sync_seconds"):
                    self.cluster.sync_weights()
                # Merged thoughts are cheap to read, but the paper's vectors are compared with the whole vocabulary.
                if self.setup.agent_config.lookahead or step == 1 or step % self.config.save_every == 0:
                    shown = self.cluster.read_thoughts(shown)
        except Exception:
            if not self.stop.is_set():  # SIGTERM may have ended processes that the workers need. The save comes first.
                raise
        metrics |= {"seconds": time.perf_counter() - started} | self.cluster.health()

        records = groups[0].records(shown)
        self.run.append("metrics.jsonl", [metrics])
        self.run.append("samples.jsonl", ({"step": step, **record} for record in records))
        self.tracker.log(metrics, [{"reward": record["reward"], "episode": transcript(record)} for record in records])
        return metrics

    def _validate(self, step: int) -> None:
        """Validate the weights of `step` if that is due and not yet done, and add the results to the step's row."""
        from eval.runner.in_memory import outcome_of

        config, run = self.config, self.run
        if not config.validation or (step % config.validation.every and step < config.steps):
            return
        rows = run.read("metrics.jsonl")
        if any(row["step"] == step and "eval_accuracy" in row for row in rows):
            return
        self.checkpointer.save()
        metrics = dict[str, float](step=step)
        with self.checkpointer.saving_if_interrupted(), _timed(metrics, "validation_seconds"):
            groups = self.orchestrator.evaluate(self.setup.heldout_problems)
            outcomes = [outcome_of(group.request.problem, group.episodes[0], group.request.scorer) for group in groups]
            accuracy = mean_of_all([None if outcome.episode.failure else outcome.score for outcome in outcomes])
            metrics |= {"eval_accuracy": accuracy} | validation_rewards(groups, rows)
            if self.setup.heldout_episodes:
                metrics["eval_loss"] = self.cluster.heldout_loss(self.setup.heldout_episodes)

        # `best/` follows the reward where the user has a part in it. The built-in terms are only a means to accuracy.
        by_reward = bool(config.environment or config.reward.functions)
        reward = metrics.get("eval_reward") if by_reward else None
        best = best_step(run)
        margin = sum(reward_margin(row, metrics, len(groups)) for row in rows if row["step"] == best)
        if (reward is not None or not by_reward) and run.is_best(accuracy, None if reward is None else reward + margin):
            with new_folder(run.best) as folder:
                self.cluster.save(folder)
                run.note_validation(folder, step, accuracy, reward)
        own_row = rows.pop() if rows and rows[-1]["step"] == step else {}
        write_jsonl(run.path / "metrics.jsonl", [*rows, own_row | metrics])
        self.tracker.log(metrics)


@contextmanager
def _timed(metrics: dict[str, float], name: str) -> Iterator[None]:
    started = time.perf_counter()
    yield
    metrics[name] = time.perf_counter() - started


def _with_fitting_backend(config: RLConfig) -> RLConfig:
    from rollout.backends.load import fit_backend

    needs_hf = config.rules.draft in ("link", "ngram")
    return config.model_copy(update={"rollout": fit_backend(config.rollout, [config.model], needs_hf)})


def _prepare(config: RLConfig, weights: bool, planned: AgentConfig | None = None) -> Setup:
    from hybridlink.training.rl.setup import prepare
    from rollout.backends.vllm.host import require_vllm

    if config.rollout.backend != "hf" and weights:
        require_vllm(config.rollout.backend)
    setup = prepare(config, weights, planned)
    columns = {column for problems in setup.problems for problem in problems for column in problem.row}
    references = config.environment_references
    only_classes = not any(reference.startswith((MCP_PREFIX, *URL_PREFIXES)) for reference in references)
    check_functions(setup.reward_functions, columns, has_instances=bool(references) and only_classes)
    answered = zip(config.data, setup.problems, strict=True)
    check_scorers(source.scorer for source, problems in answered if any(problem.answers for problem in problems))
    return setup


def _dry_run(config: RLConfig, gpus: int | None, card: str | None) -> None:
    import torch

    from hybridlink.training.estimate.rl import before_sft, longest_prompt, plan_rl
    from rollout.distributed.placement import plan_placement

    config, planned = before_sft(config)
    config = _with_fitting_backend(config)
    setup = _prepare(config, weights=False, planned=planned)
    plan = plan_placement(
        config.rollout, config.learners, gpus or (0 if config.learners else torch.cuda.device_count())
    )
    print(f"{sum(map(len, setup.problems)):,} problems; {config.steps * config.prompts_per_step:,} will be drawn")
    print(f"{len(plan.learners)} learners and {len(plan.workers)} rollout workers on {sum(plan.bundles)} devices")
    prompt = longest_prompt(config, setup.agent_config, (problem for own in setup.problems for problem in own))
    print(plan_rl(config, len(plan.learners), len(plan.workers), card, prompt))


if __name__ == "__main__":
    run_command(rl, "train_rl.py", sys.argv[1:])
