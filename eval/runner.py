"""Running one model on one task, and summing up."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any

from eval.statistics import ci95
from eval.tasks import Task
from hybridlink.console import progress
from hybridlink.data.problems import Problem
from hybridlink.decoding import Rules, Sampling
from hybridlink.episode import Episode, Observation, Thought
from hybridlink.errors import InputError
from hybridlink.model.checkpoint import load_model
from hybridlink.model.hybrid import Profile
from hybridlink.toolbox import build_tools
from hybridlink.training import TrainingConfig
from rewards.extraction import prediction
from rewards.scorers import score
from rollout.agent import make_request
from rollout.engine import Engine
from rollout.sequence import Rewrite


@dataclass(frozen=True)
class Outcome:
    problem: Problem
    episode: Episode
    prediction: str | None
    score: float

    @property
    def truncated(self) -> bool:
        return self.episode.end != "eos"

    def record(self) -> dict[str, Any]:
        return self.episode.record() | self.problem.record() | {"prediction": self.prediction, "score": self.score}


def judge(problem: Problem, episode: Episode, scorer: str) -> Outcome:
    """An episode that was cut off counts only if it had given its answer: its last number is not one."""
    words = episode.own_words
    gave_answer = episode.end == "eos" or "</answer>" in words or "\\boxed" in words
    answer = prediction(words, scorer) if gave_answer else None
    return Outcome(problem, episode, answer, score(answer, problem.answers, scorer))


def choose_method(asked: str | None, profile: Profile | None, model: str) -> str:
    natural = "baseline" if profile is None else "text" if profile.text_only else "hybrid"
    if asked == "hybrid" and natural != "hybrid":
        raise InputError(f"--method hybrid: {model} has no trained HybridLink; use --method {natural}")
    if asked == "text" and natural == "baseline":
        raise InputError(f"--method text: {model} was not trained as an agent; use --method baseline")
    return asked or natural


def run_task(
    engine: Engine,
    task: Task,
    method: str,
    rules: Rules,
    sampling: Sampling,
    seed: int,
    system: str | None = None,
    label: str | None = "",
    rewrites: Sequence[Rewrite] = (),
) -> tuple[list[Outcome], float]:
    """The outcomes in the task's order, and the seconds that generating them took. No `label`: no progress bar."""
    rules = rules.model_copy(update={"text_only": rules.text_only or method != "hybrid"})
    questions = [problem.question for problem in task.problems]
    if method == "baseline":
        questions = [f"{question}\n{task.instruction}".strip() for question in questions]
        system = system or ""
    requests = (make_request(engine.model, text, rules, sampling, seed + i, system) for i, text in enumerate(questions))
    if rewrites:
        requests = (replace(request, rewrite=rewrite) for request, rewrite in zip(requests, rewrites, strict=True))
    start = time.perf_counter()
    bar = progress(f"{task.name} ({label or method})", len(questions), engine.run(requests), show=label is not None)
    episodes = dict(iter(bar))
    seconds = time.perf_counter() - start
    return [judge(problem, episodes[index], task.scorer) for index, problem in enumerate(task.problems)], seconds


def summarise(outcomes: Sequence[Outcome], seconds: float) -> dict[str, Any]:
    scores = [outcome.score for outcome in outcomes]
    episodes = [outcome.episode for outcome in outcomes]
    statuses = [{result.status for result in episode.of_type(Observation)} for episode in episodes]
    self_ended = [any(thought.exit == "anchor" for thought in episode.of_type(Thought)) for episode in episodes]
    counts = ("text_tokens", "latent_steps", "forward_passes", "tool_calls")
    return {
        "n": len(outcomes),
        "accuracy": fmean(scores),
        "ci95": ci95(scores),
        "truncated": sum(outcome.truncated for outcome in outcomes),
        "unparsed": sum(outcome.prediction is None and not outcome.truncated for outcome in outcomes),
        "tool_failures": sum("failed" in seen for seen in statuses),
        "seconds": round(seconds, 2),
        **{count: fmean(getattr(episode, count) for episode in episodes) for count in counts},
        "thought_and_acted": fmean(ended and "ok" in seen for ended, seen in zip(self_ended, statuses, strict=True)),
    }


def validation_scores(config: TrainingConfig, task: Task, checkpoint: Path, rank: int, ranks: int) -> list[float]:
    """Greedy scores of a checkpoint on one rank's share of the held-out problems."""
    assert config.validation is not None
    model = load_model(checkpoint)
    assert model.profile is not None
    engine = Engine(model, build_tools(model.profile.tools, config))
    share = Task(task.name, task.scorer, task.problems[rank::ranks])
    method = choose_method(None, model.profile, str(checkpoint))
    outcomes, _ = run_task(engine, share, method, config.validation.rules, Sampling(), config.seed, label=None)
    return [outcome.score for outcome in outcomes]
