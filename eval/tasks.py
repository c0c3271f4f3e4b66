"""What can be evaluated: a named task, or a scorer with the user's file."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from hybridlink.data.generator import generate
from hybridlink.data.problems import Problem, parse_problem
from hybridlink.data.readers import Row, make_row, read_rows
from hybridlink.data.sources import GENERATED, as_problem
from hybridlink.errors import InputError, suggest
from rewards.extraction import choice_letter
from rewards.scorers import SCORERS

_GENERATED_PROBLEMS = 200  # when no number is asked for
_INSTRUCTIONS = {
    "math": "Solve this step by step, and put the final answer in \\boxed{}.",
    "choice": "Put the letter of the right option in \\boxed{}.",
    "qa": "Put a short answer in \\boxed{}.",
}


@dataclass(frozen=True)
class Benchmark:
    scorer: str
    hub_id: str
    config: str | None
    split: str


BENCHMARKS = {
    "svamp": Benchmark("math", "ChilleD/SVAMP", None, "train+test"),  # that copy divides the 1,000 problems in two
    "gsm8k": Benchmark("math", "openai/gsm8k", "main", "test"),
}


@dataclass(frozen=True)
class Task:
    name: str
    scorer: str
    problems: list[Problem]
    instruction: str = ""  # follows the question, for a model that was never taught the format
    source: str | None = None  # the file or Hub id


def load_task(name: str, data: str | None, limit: int | None, instruction: str | None = None) -> Task:
    scorer, problems = _read(name, data, limit)
    return Task(name, scorer, problems, _INSTRUCTIONS[scorer] if instruction is None else instruction, data)


def _read(name: str, data: str | None, limit: int | None) -> tuple[str, list[Problem]]:
    known = [GENERATED, *BENCHMARKS, *SCORERS]
    if name not in known:
        raise InputError(f"--task: no task is called {name!r}; {suggest(name, known)}")
    if name == GENERATED:
        if data:
            raise InputError("--data does not go with --task generated; name a scorer, such as --task math")
        return "math", [*map(as_problem, itertools.islice(generate("test"), limit or _GENERATED_PROBLEMS))]
    if name in SCORERS and not data:
        raise InputError(f"--task {name} names a scorer, so it needs --data FILE")
    scorer = name if name in SCORERS else BENCHMARKS[name].scorer
    problems = []
    for index, row in enumerate(itertools.islice(read_rows(data) if data else _hub_rows(BENCHMARKS[name]), limit)):
        problems.append(parse_problem(row, index))
        if scorer == "choice" and not all(map(choice_letter, problems[-1].answers)):
            raise InputError(f"{row.where}: the answer to a choice should be a letter, not {problems[-1].answers[0]!r}")
    return scorer, problems


def _hub_rows(benchmark: Benchmark) -> Iterator[Row]:
    from datasets import load_dataset

    try:
        rows = load_dataset(benchmark.hub_id, benchmark.config, split=benchmark.split)
    except Exception as error:  # the library raises its HTTP client's errors as well as its own
        reason = str(error).strip().partition("\n")[0]
        raise InputError(f"cannot fetch {benchmark.hub_id} ({reason}); give a local copy with --data") from None
    return (make_row(row, f"{benchmark.hub_id}, row {number}") for number, row in enumerate(rows, 1))
