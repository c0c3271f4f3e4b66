"""The audit, the inspector and validation during training run one engine on one task, and store nothing."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from eval.runner.methods import attempt, choose_method
from eval.runner.reward_functions import RewardFunctions
from eval.tasks.grading import Grader
from eval.tasks.task import Task
from hybridlink.config.generation import EngineSettings
from hybridlink.data.problems import Problem
from hybridlink.data.toolbox import build_tools
from hybridlink.episode import Episode
from hybridlink.errors import RunStopped
from hybridlink.model.checkpoint import load_model
from hybridlink.model.messages import reply_text
from hybridlink.training.config import TrainingConfig
from hybridlink.utils.console import progress
from rewards.scorers.extraction import prediction
from rewards.scorers.registry import score
from rollout.engine.async_engine import AsyncEngine
from rollout.engine.sequence import Rewrite
from rollout.envs.base import ToolEnvironment
from rollout.loading import make_engine
from rollout.options import Generation
from tools.environments.environments import Environments


@dataclass(frozen=True)
class Outcome:
    problem: Problem
    episode: Episode
    score: float


def final_answer(episode: Episode, scorer: str) -> str | None:
    """An episode that was cut off counts only if it had given its answer: its last number is not one."""
    if episode.failure:
        return None
    if episode.reward is not None:  # The environment has scored the episode, so no answer is extracted.
        return reply_text(episode)
    words = episode.completion_text if episode.format == "paper" else reply_text(episode)
    gave_answer = episode.end == "eos" or "</answer>" in words or "\\boxed" in words
    gave_answer |= scorer == "code" and "```" in words  # The extractor takes only a block that was closed.
    return prediction(words, scorer) if gave_answer else None


def outcome_of(problem: Problem, episode: Episode, scorer: str) -> Outcome:
    """The outcome's score is the environment's reward, or else the score of the answer."""
    if episode.reward is not None or not problem.answers:
        return Outcome(problem, episode, episode.reward or 0.0)
    return Outcome(problem, episode, score(final_answer(episode, scorer), problem.answers, scorer))


@dataclass(frozen=True)
class Runner:
    """A runner has what a model's episodes on a task need, apart from the engine."""

    task: Task
    options: Generation
    tools: ToolEnvironment
    environments: Environments | None = None
    rewards: RewardFunctions | None = None

    def run(self, engine: AsyncEngine, label: str | None = None, rewrites: Sequence[Rewrite] = ()) -> list[Outcome]:
        """Return an outcome for each problem, in the task's order. With a `label`, a progress bar is shown."""
        options, task = self.options, self.rewards.prepared(self.task) if self.rewards else self.task
        method = "latent_mas" if options.team else choose_method(None, engine.model.agent_config, "the model")
        seeds = range(options.seed, options.seed + len(task.problems))
        stream = attempt(engine, self.tools, method, task, seeds, options, rewrites, self.environments)
        stream = self.rewards.rewarded(stream, task) if self.rewards else stream
        episodes = dict(iter(progress(f"{task.name} ({label})", len(seeds), stream, show=bool(label))))
        grader, outcomes = Grader(task, options.python), []
        for index, problem in enumerate(task.problems):
            episode = episodes[index]
            answer = final_answer(episode, task.scorer)
            if (score := grader(problem, answer, reward=episode.reward).score) is None:
                raise RunStopped(f"the sandbox failed on the tests of problem {problem.id}")
            outcomes.append(Outcome(problem, episode, score))
        return outcomes


def validation_scores(config: TrainingConfig, task: Task, checkpoint: Path, rank: int, ranks: int) -> list[float]:
    """Score a checkpoint's greedy episodes on one rank's share of the held-out problems."""
    assert config.validation is not None
    model = load_model(checkpoint)
    assert model.agent_config is not None
    engine = make_engine(model, EngineSettings(compile=False))  # Compiling would take longer than it saves.
    tools = ToolEnvironment(build_tools(model.agent_config.tools, config))
    share = Task(task.name, task.scorer, task.problems[rank::ranks])
    options = Generation(**dict(config.validation.rules), seed=config.seed)
    return [outcome.score for outcome in Runner(share, options, tools).run(engine)]
