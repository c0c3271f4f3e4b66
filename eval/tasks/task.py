"""A task is a benchmark, or a scorer with the user's file. A suite is several benchmarks."""

import itertools
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from eval.tasks.benchmarks import BENCHMARKS, SCORER_TASKS, SUITES
from hybridlink.data.generator import generate
from hybridlink.data.io import hub
from hybridlink.data.io.readers import read_rows
from hybridlink.data.io.rows import Decimals, Row
from hybridlink.data.problems import Problem, parse_open_problem
from hybridlink.data.sources import GENERATED, SEEDS, Source, as_problem
from hybridlink.errors import InputError, suggest
from rewards.scorers.judged import Rubric
from tools.environments.environments import Environments

LOCAL = "local"  # This suite has every benchmark with a file in the data folder.
ENVIRONMENT = "environment"  # This is the task's name when only an environment is given.
_TEST_SEEDS = 1000  # An environment's test seeds start here, far from those that a run trains on.
_LOCAL_SPLITS = ("test", "validation")
_GENERATED_PROBLEMS = 200  # This many are made when no number is asked for.
_INSTRUCTIONS = {
    "math": "Solve this step by step, and put the final answer in \\boxed{}.",
    "choice": "Put the letter of the right option in \\boxed{}.",
    "qa": "Put a short answer in \\boxed{}.",
    "exact": "Put the answer in \\boxed{}: a number without units, a few words, or a list with commas.",
    "code": "",  # The question has the instruction, since every method needs it.
}


@dataclass(frozen=True)
class Task:
    name: str
    scorer: str
    problems: list[Problem]
    instruction: str = ""  # This follows the question for a model that was never taught the format.
    source: str | None = None  # This is the file or the Hub id.
    rubric: Rubric | None = None
    requires: tuple[str, ...] = ()
    environment_functions: tuple[str, ...] = ()  # These reward functions, each FILE.py:NAME, take `environments`.


@dataclass(frozen=True)
class Selection:
    """A selection says which part of the data to read, where that is not the benchmark's own."""

    config: str | None = None
    split: str | None = None
    columns: dict[str, str] | None = None
    decimals: Decimals = "auto"


_OWN = Selection()


def load_tasks(
    names: Iterable[str],
    data: str | None,
    limit: int | None,
    instruction: str | None = None,
    part: Selection = _OWN,
    for_environment: bool = False,
    for_rewards: bool = False,
) -> list[Task]:
    """For an environment or for reward functions, problems keep their rows and need no answer or named task."""
    if limit is not None and limit < 1:
        raise InputError(f"max_samples should be 1 or more (got {limit})")
    if not (names := list(names) or (["qa"] if for_rewards and not for_environment else [])):
        if not for_environment:
            raise InputError("give --task, --environment or --reward-functions")
        return [_environment_task(data, limit, instruction, part)]
    members = list(dict.fromkeys(member for name in names for member in _members(name, data, part.split)))
    if len(members) > 1 and data and not Path(data).is_dir():
        raise InputError(f"--data {data}: several tasks need a folder that holds TASK/SPLIT.jsonl for each")
    return [load_task(name, data, limit, instruction, part, for_environment, for_rewards) for name in members]


def load_task(
    name: str,
    data: str | None,
    limit: int | None,
    instruction: str | None = None,
    part: Selection = _OWN,
    for_environment: bool = False,
    for_rewards: bool = False,
    needs_answers: bool = True,
) -> Task:
    """`data` is a file, a folder of benchmarks, or a Hub id that replaces the benchmark's own."""
    known, keeps_rows = BENCHMARKS | SCORER_TASKS, for_environment or for_rewards
    if name == GENERATED:
        if data or part != _OWN:
            raise InputError("--task generated reads no data; for --data, name a scorer, such as --task math")
        generated = [*map(as_problem, itertools.islice(generate("test"), limit or _GENERATED_PROBLEMS))]
        generated = [replace(own, row=own.record()) for own in generated] if keeps_rows else generated
        return Task(name, "math", generated, _INSTRUCTIONS["math"] if instruction is None else instruction)
    if name in (*SUITES, LOCAL):
        raise InputError(f"--task {name} is a suite; name one benchmark")
    if name not in known:
        raise InputError(f"--task: no task is called {name!r}; {suggest(name, [GENERATED, *known, *SUITES, LOCAL])}")
    benchmark, config, split = known[name], part.config, part.split
    source = data or benchmark.hub_id
    if source is None or (name in SCORER_TASKS and Path(source).is_dir()):
        raise InputError(f"--task {name} {'names a scorer, so it ' * (name in SCORER_TASKS)}needs --data FILE")
    if data and Path(data).is_dir():
        if not (file := _local_file(name, data, split)):
            raise InputError(f"--data {data}: no file such as {name}/{split or 'test'}.jsonl there")
        source, split = str(file), None
    elif source == benchmark.hub_id:
        config, split = config or benchmark.config, split or benchmark.split
    rows = read_rows(source, config, split, part.columns, part.decimals, published=name in BENCHMARKS)

    def adapt(row: Row, index: int) -> Problem | None:
        if name in SCORER_TASKS and (keeps_rows or not needs_answers):
            problem: Problem | None = parse_open_problem(row, index, benchmark.scorer, for_environment)
        else:
            problem = benchmark.adapter(row, index)
        return problem and replace(problem, row=row.columns if keeps_rows else {})

    adapted = (adapt(row, index) for index, row in enumerate(rows))
    if not (problems := list(itertools.islice(filter(None, adapted), limit))):
        raise InputError(f"{source}: every row needs an image or a file, and {name} is run on text alone")
    if instruction is None:
        instruction = _INSTRUCTIONS[benchmark.scorer] if any(problem.answers for problem in problems) else ""
    return Task(name, benchmark.scorer, problems, instruction, source, benchmark.rubric, benchmark.requires)


def check_environments(environments: Environments, tasks: Iterable[Task], scored: bool = True) -> None:
    """Every problem must fit its environment. If it is `scored`, it needs an answer or the environment's reward."""
    for task in tasks:
        for number, problem in enumerate(task.problems, 1):
            try:
                name, _ = environments.choose(problem.row)
            except ValueError as error:
                raise InputError(f"{task.source or task.name}, problem {number}: {error}") from None
            if scored and not (problem.answers or environments.descriptions[name].gives_reward):
                raise InputError(
                    f"{task.source or task.name}, problem {number}: it has no answer, and its environment no get_reward"
                )


def training_part(name: str, data: str, part: Selection) -> Selection:
    """Select what may be trained on: by default the `train` split, and never a split that `eval` scores."""
    if Path(data).is_dir():
        file = name in BENCHMARKS and _local_file(name, data, part.split or "train")
        scored = [name] if file and file == _local_file(name, data, None) else []
    elif hub.is_data_set(data):
        asked = set(re.findall(r"\w+", part.split or "train"))
        hub_id = data.removeprefix("hf://datasets/").rstrip("/").lower()
        own = ((known, benchmark) for known, benchmark in BENCHMARKS.items() if str(benchmark.hub_id).lower() == hub_id)
        scored = [known for known, benchmark in own if asked & {*benchmark.split.split("+")}]
    else:
        return part
    if scored:
        raise InputError(
            f"{data}: its split {part.split or 'train'!r} is what `eval --task {scored[0]}` scores; train on other data"
        )
    return replace(part, split=part.split or "train")


def _environment_task(data: str | None, limit: int | None, instruction: str | None, part: Selection) -> Task:
    """Without data, the environment makes its own tasks, from a seed if it takes one."""
    if data:
        return replace(load_task("qa", data, limit, instruction or "", part, for_environment=True), name=ENVIRONMENT)
    seeds = Source(path=SEEDS, seed=_TEST_SEEDS, limit=limit or _GENERATED_PROBLEMS)
    return Task(ENVIRONMENT, "qa", seeds.problems_for_environment(), instruction or "")


def _members(name: str, data: str | None, split: str | None) -> list[str]:
    if name != LOCAL:
        return SUITES.get(name, name).split()
    if found := [known for known in BENCHMARKS if data and _local_file(known, data, split)]:
        return found
    raise InputError(f"--task {LOCAL} needs --data DIR, a folder with files such as gsm8k/{split or 'test'}.jsonl")


def _local_file(name: str, folder: str, split: str | None) -> Path | None:
    for stem in [split] if split else dict.fromkeys([BENCHMARKS[name].split, *_LOCAL_SPLITS]):
        if split or stem != "train":  # A Hub copy may call its only split that, but a local one is for training.
            files = sorted(path for path in Path(folder, name).glob("*") if path.name.partition(".")[0] == stem)
            if len(files) > 1:
                raise InputError(f"--data {folder}: both {files[0]} and {files[1].name} could be meant; name one")
            if files:
                return files[0]
    return None
