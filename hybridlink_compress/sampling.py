"""This module samples a model's own episodes, and journals what is made of them so that none is sampled twice."""

import zlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from eval.runner.options import EvalOptions
from eval.runner.reward_functions import RewardFunctions
from eval.runner.worker import start_worker
from eval.tasks.task import Task
from hybridlink.data.fingerprint import fingerprint
from hybridlink.data.problems import Problem
from hybridlink.episode import Episode, Observation
from hybridlink.model.checkpoint import read_agent_config
from hybridlink.utils.console import progress
from hybridlink.utils.journal import journal_of
from hybridlink.utils.results import Record
from tools.environments.environments import Environments

# These options decide where and how fast episodes are sampled, so a stored sample serves under any of their values.
_FREE_KEYS = {"samples", "workers", "backend", "vllm", "engine", "device", "dtype"}

Job = tuple[Problem, int]  # A job is a problem and the number of one of its samples.


def sample(
    folder: Path,
    task: Task,
    options: EvalOptions,
    keep: Callable[[Problem, Episode], Record],
    out: Path,
    environments: Environments | None = None,
    rewards: RewardFunctions | None = None,
) -> list[Record]:
    """Return what `keep` makes of each episode, problem by problem. The journal stays beside `out`."""
    method = "text" if read_agent_config(folder) else "baseline"

    def results(missing: Iterator[Job]) -> Iterator[Record]:
        jobs = list(missing)
        rest = replace(rewards.prepared(task) if rewards else task, problems=[problem for problem, _ in jobs])
        seeds = [options.seed + zlib.crc32(_key(job).encode()) for job in jobs]
        finished: dict[int, Record] = {}
        due = 0
        with start_worker(folder, options, True, environments) as worker:
            episodes = worker.attempt(method, rest, seeds)
            episodes = rewards.rewarded(episodes, rest) if rewards else episodes
            for place, episode in progress("sampling", len(jobs), episodes):
                finished[place] = keep(rest.problems[place], episode)
                while due in finished:
                    yield finished.pop(due)
                    due += 1

    inputs = [*fingerprint(options, {"": folder}).values()]
    fixed = options.model_dump(mode="json", exclude=_FREE_KEYS, exclude_defaults=True)
    with journal_of(out, [inputs, fixed, task.scorer, task.instruction], keep=True) as journal:
        jobs = [(problem, number) for problem in task.problems for number in range(options.samples)]
        return list(journal.results(jobs, results, _key))


def flaw_of(episode: Episode) -> str | None:
    """Say why an episode cannot be trained on, if it cannot."""
    results = list(episode.of_type(Observation))
    if episode.failure:
        return "with a broken environment or reward"
    if any(result.status == "failed" for result in results):
        return "with a broken tool"
    if episode.end != "eos":
        return "cut off"
    return "malformed" if any(result.call is None or result.call.problem for result in results) else None


def _key(job: Job) -> str:
    """A sample depends on its problem, and not on that problem's place, which a limit or a hold-out would move."""
    return ascii((job[0].record(), job[1]))
