"""One engine on one task, in memory: for the audit, the inspector and validation during training."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from eval.runner.methods import attempt, choose_method
from eval.tasks.grading import Grader
from eval.tasks.task import Task
from hybridlink.config.generation import EngineSettings
from hybridlink.data.problems import Problem
from hybridlink.data.toolbox import build_tools
from hybridlink.episode import Episode
from hybridlink.model.checkpoint import load_model
from hybridlink.model.messages import reply_text
from hybridlink.training.config import TrainingConfig
from hybridlink.utils.console import progress
from rewards.scorers.extraction import prediction
from rewards.scorers.registry import score
from rollout.engine.sequence import Rewrite
from rollout.envs.loop import AgentLoop
from rollout.options import Generation
from tools.environments.environments import Environments


@dataclass(frozen=True)
class Outcome:
    problem: Problem
    episode: Episode
    prediction: str | None
    score: float


def final_answer(episode: Episode, scorer: str) -> str | None:
    """An episode that was cut off counts only if it had given its answer: its last number is not one."""
    if episode.failure:
        return None
    if episode.reward is not None:  # then nothing is looked for in it
        return reply_text(episode)
    words = episode.completion_text if episode.format == "paper" else reply_text(episode)
    gave_answer = episode.end == "eos" or "</answer>" in words or "\\boxed" in words
    gave_answer |= scorer == "code" and "```" in words  # a block that was not closed is no program
    return prediction(words, scorer) if gave_answer else None


def outcome_of(problem: Problem, episode: Episode, scorer: str) -> Outcome:
    """The environment's reward, or else the answer's score."""
    answer = final_answer(episode, scorer)
    if episode.reward is not None or not problem.answers:
        return Outcome(problem, episode, answer, episode.reward or 0.0)
    return Outcome(problem, episode, answer, score(answer, problem.answers, scorer))


def run_task(
    engine: AgentLoop,
    task: Task,
    method: str,
    options: Generation,
    label: str | None = None,
    rewrites: Sequence[Rewrite] = (),
    show_progress: bool = True,
    environments: Environments | None = None,
) -> list[Outcome]:
    """The outcomes in the task's order."""
    grader = Grader(task, options.python)
    seeds = range(options.seed, options.seed + len(task.problems))
    stream = attempt(engine, method, task, seeds, options, rewrites, environments)
    episodes = dict(iter(progress(f"{task.name} ({label or method})", len(seeds), stream, show=show_progress)))
    outcomes = []
    for index, problem in enumerate(task.problems):
        answer = final_answer(episodes[index], task.scorer)
        grade = grader(problem, answer, reward=episodes[index].reward)
        outcomes.append(Outcome(problem, episodes[index], answer, grade.score or 0.0))
    return outcomes


def validation_scores(config: TrainingConfig, task: Task, checkpoint: Path, rank: int, ranks: int) -> list[float]:
    """Greedy scores of a checkpoint on one rank's share of the held-out problems."""
    assert config.validation is not None
    model = load_model(checkpoint)
    assert model.agent_config is not None
    short_lived = EngineSettings(compile=False)  # compiling would take longer than it saves
    engine = AgentLoop(model, build_tools(model.agent_config.tools, config), short_lived)
    share = Task(task.name, task.scorer, task.problems[rank::ranks])
    method = choose_method(None, model.agent_config, str(checkpoint))
    options = Generation(**dict(config.validation.rules), seed=config.seed)
    return [outcome.score for outcome in run_task(engine, share, method, options, show_progress=False)]
