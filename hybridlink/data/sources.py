"""Where a run's data comes from: a file, or the built-in generator."""

import itertools
import random
from collections.abc import Iterator, Sequence
from typing import Any, Literal

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from hybridlink.config.loader import Settings
from hybridlink.data.generator import generate
from hybridlink.data.io.readers import Row, make_row, read_rows
from hybridlink.data.problems import Problem, parse_problem
from hybridlink.data.trajectories import Trajectory, is_trajectory, parse_trajectory
from hybridlink.data.worked import Solution, run_solutions
from hybridlink.errors import InputError
from tools.sandbox.python import PythonTool
from tools.settings import PythonSettings

GENERATED = "generated"
_GENERATED_ROWS = 1000  # when no limit is given

ScorerKind = Literal["math", "choice", "qa"]


class Source(Settings):
    path: str  # a file, an `hf://` path, a Hub data set's id, or `generated`
    config: str | None = None  # of a Hub data set
    split: str | None = None
    columns: dict[str, str] = Field(default_factory=dict)  # from our names to the file's
    limit: PositiveInt | None = None  # use the first rows only
    seed: int = 0  # of the generator
    weight: PositiveFloat | None = None  # share of a mixture; without weights, shares follow the sizes
    scorer: ScorerKind = "math"

    @model_validator(mode="before")
    @classmethod
    def _bare_path(cls, value: Any) -> Any:
        return {"path": value} if isinstance(value, str) else value

    def problems(self) -> list[Problem]:
        if self.path == GENERATED:
            return [as_problem(solution) for solution in self._generated()]
        return [parse_problem(row, index) for index, row in enumerate(self._rows())]

    def trajectories(self, python: PythonSettings) -> list[Trajectory]:
        if self.path == GENERATED:
            records = run_solutions(self._generated(), PythonTool(python))
            return [parse_trajectory(make_row(record, GENERATED)) for record in records if record]
        return [parse_trajectory(row) for row in self._rows()]

    def has_trajectories(self) -> bool:
        return self.path == GENERATED or is_trajectory(next(self._rows()))

    def _generated(self) -> Iterator[Solution]:
        return itertools.islice(generate("train", self.seed), self.limit or _GENERATED_ROWS)

    def _rows(self) -> Iterator[Row]:
        return itertools.islice(read_rows(self.path, self.config, self.split, self.columns), self.limit)


def as_problem(solution: Solution) -> Problem:
    return Problem(solution.id, solution.question, (solution.answer,))


def as_list(value: Any) -> Any:
    """Lets a config give one source without a list around it."""
    return value if isinstance(value, list | tuple) else [value]


def mixture(sources: Sequence[Source], sizes: Sequence[int], seed: str) -> Iterator[tuple[int, int]]:
    """An endless stream of (source, row). Each source runs through all its rows before it repeats one."""
    weights = [source.weight for source in sources if source.weight]
    if 0 < len(weights) < len(sources):
        raise InputError("data: give a weight to every source or to none")
    shares = weights or sizes
    rng = random.Random(seed)
    queues: list[list[int]] = [[] for _ in sources]
    drawn = [0] * len(sources)
    while True:
        source = min(range(len(sources)), key=lambda index: (drawn[index] + 0.5) / shares[index])
        drawn[source] += 1
        queues[source] = queues[source] or rng.sample(range(sizes[source]), sizes[source])
        yield source, queues[source].pop()
