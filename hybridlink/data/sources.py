"""A source is where a run's data comes from: a file, a Hub data set or the built-in generator."""

import contextlib
import itertools
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, Literal, TypeVar

from pydantic import Field, PositiveFloat, PositiveInt

from hybridlink.data.conversion import Unusable
from hybridlink.data.convert.chats import MESSAGE_COLUMNS, in_chat_format
from hybridlink.data.generator import explained, generate
from hybridlink.data.io.readers import scan_rows
from hybridlink.data.io.rows import MAX_UNUSABLE, BadRow, Decimals, Row, make_row
from hybridlink.data.problems import Problem, parse_open_problem, parse_problem
from hybridlink.data.trajectories import Trajectory, is_trajectory, parse_trajectory
from hybridlink.data.worked import Solution, run_solutions
from hybridlink.errors import InputError
from hybridlink.utils.console import log
from tools.sandbox.python import PythonTool
from tools.settings import PythonSettings, Shorthand

GENERATED = "generated"
SEEDS = "seeds"  # These rows hold only a `seed`, for an environment that makes its own tasks.
_GENERATED_ROWS = 1000  # This many rows are generated when no limit is given.

ScorerKind = Literal["math", "choice", "qa"]
T = TypeVar("T")


class Source(Shorthand):
    path: str
    """A file, an `hf://` path, a Hub data set's id, `generated`, or for an environment `seeds`."""
    config: str | None = None
    """The configuration of a Hub data set."""
    split: str | None = None
    """The split of a Hub data set."""
    columns: dict[str, str] = Field(default_factory=dict)
    """A mapping from our column names to the file's, such as `{question: task}`."""
    decimals: Decimals = "auto"
    """The decimal mark of a table's answers. `point` keeps them as typed; `auto` guesses it between semicolons."""
    limit: PositiveInt | None = None
    """Read the first rows only."""
    seed: int = 0
    """The seed of `generated` data, and of `seeds`."""
    explain: bool = False
    """The thought of a `generated` trajectory is a sentence that names the operation, and not just its phrase."""
    weight: PositiveFloat | None = None
    """The source's share of a mixture. Without weights, shares follow the sizes."""
    scorer: ScorerKind = "math"
    """The scorer of the answers to its problems."""
    max_unusable: float = Field(default=MAX_UNUSABLE, ge=0, lt=1)
    """The share of rows that may be unusable. They are dropped and counted, and more of them stop the run."""

    def problems(self) -> list[Problem]:
        if self.path == GENERATED:
            return [as_problem(solution) for solution in self._generated()]
        return self._usable(lambda row, index: parse_problem(row, index, self.scorer))

    def problems_for_functions(self) -> list[Problem]:
        """Read problems with their rows. If more than a few lack an answer, the reward functions do the scoring."""
        if self.path == GENERATED:
            return self.problems_for_environment()
        with contextlib.suppress(InputError):
            return self._usable(lambda row, index: replace(parse_problem(row, index, self.scorer), row=row.columns))
        problems = self._usable(lambda row, index: parse_open_problem(row, index, self.scorer))
        unanswered = sum(not problem.answers for problem in problems)
        log.warning("%s: %d rows have no answer to score, so reward.correct gives them 0.", self.path, unanswered)
        return problems

    def problems_for_environment(self, check: Callable[[Problem], object] = id) -> list[Problem]:
        """Read an environment's tasks with their rows. `check` raises ValueError for a task that does not fit."""

        def parse(row: Row, index: int) -> Problem:
            problem = parse_open_problem(row, index, self.scorer, for_environment=True)
            try:
                check(problem)
            except ValueError as error:
                raise InputError(f"{row.where}: {error}") from None
            return problem

        return self._usable(parse)

    def trajectories(self, python: PythonSettings) -> list[Trajectory]:
        if self.path == GENERATED:
            solutions = map(explained, self._generated()) if self.explain else self._generated()
            records = run_solutions(solutions, PythonTool(python))
            return [parse_trajectory(make_row(record, GENERATED)) for record in records if record]
        return self._usable(_trajectory)

    def has_trajectories(self) -> bool:
        if self.path == GENERATED:
            return True
        return next((is_trajectory(row) for row in self._rows() if isinstance(row, Row)), False)

    def _usable(self, parse: Callable[[Row, int], T]) -> list[T]:
        kept, faults = [], []
        for index, row in enumerate(self._rows()):
            try:
                if isinstance(row, BadRow):
                    raise row
                kept.append(parse(row, index))
            except InputError as error:
                faults.append(str(error))
        total = len(kept) + len(faults)
        count = f"{len(faults)} of {total} rows are unusable"
        if len(faults) / total > self.max_unusable:
            raise InputError(f"{faults[0]} ({count}, and `max_unusable` allows a share of {self.max_unusable:g})")
        if faults:
            log.warning("%s: %s and dropped. The first: %s", self.path, count, faults[0])
        return kept

    def _generated(self) -> Iterator[Solution]:
        return itertools.islice(generate("train", self.seed), self.limit or _GENERATED_ROWS)

    def _rows(self) -> Iterator[Row | BadRow]:
        if self.path == SEEDS:
            first = self.seed << 20
            return (make_row({"seed": seed}, SEEDS) for seed in range(first, first + (self.limit or _GENERATED_ROWS)))
        if self.path == GENERATED:
            return (make_row(as_problem(solution).record(), GENERATED) for solution in self._generated())
        return itertools.islice(scan_rows(self.path, self.config, self.split, self.columns, self.decimals), self.limit)


def _trajectory(row: Row, index: int) -> Trajectory:
    """A raw chat log is converted as `data convert --format chat` would convert it."""
    if is_trajectory(row) or row.first(*MESSAGE_COLUMNS) is None:
        return parse_trajectory(row)
    try:
        return parse_trajectory(Row(in_chat_format(row, index, {}), row.where))
    except Unusable as reason:
        raise InputError(f"{row.where}: {reason}") from None


def as_problem(solution: Solution) -> Problem:
    return Problem(solution.id, solution.question, (solution.answer,))


def as_list(value: Any) -> Any:
    """Wrap a single value in a list, so that a config can give one source without brackets."""
    return value if isinstance(value, list | tuple) else [value]


def check_weights(sources: Sequence[Source]) -> Sequence[Source]:
    if len({source.weight is None for source in sources}) > 1:
        raise ValueError("give a weight to every source or to none")
    return sources


def mixture(sources: Sequence[Source], sizes: Sequence[int], seed: str) -> Iterator[tuple[int, int]]:
    """Yield (source, row) indices without end. Each source runs through all its rows before it repeats one."""
    shares = [source.weight or size for source, size in zip(sources, sizes, strict=True)]
    rng = random.Random(seed)
    queues: list[list[int]] = [[] for _ in sources]
    drawn = [0] * len(sources)
    while True:
        source = min(range(len(sources)), key=lambda index: (drawn[index] + 0.5) / shares[index])
        drawn[source] += 1
        queues[source] = queues[source] or rng.sample(range(sizes[source]), sizes[source])
        yield source, queues[source].pop()
