"""An audit splits accuracy by the length of a problem's reasoning, since short chains often need no thought."""

import itertools
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from eval.tasks.benchmarks import BENCHMARKS
from eval.tasks.task import Task
from hybridlink.data.io.readers import read_rows
from hybridlink.data.io.rows import Row

_GROUPS = 10  # Neighbouring lengths are joined until each group has a tenth of the problems.


def stated_lengths(task: Task) -> list[int] | None:
    """Return the number of steps in each problem's solution, if the data gives it for all of them."""
    if not task.source:
        return None
    own = BENCHMARKS.get(task.name)
    config, split = (own.config, own.split) if own and own.hub_id == task.source else (None, None)
    every_row = read_rows(task.source, config, split, published=bool(own))
    rows = (row for index, row in enumerate(every_row) if not own or own.adapter(row, index))
    lengths = [*map(_length, itertools.islice(rows, len(task.problems)))]
    known = [length for length in lengths if length is not None]
    return known if len(known) == len(task.problems) else None


def _length(row: Row) -> int | None:
    """Read the column `steps`, as a list or a count, or count the calculator notes of a solution like GSM8K's."""
    steps, solution = row.nested("steps", "chain_length"), str(row.first("answer", "solution"))
    if isinstance(steps, list):
        return len(steps)
    if (count := str(steps).removesuffix(".0")).isdecimal():
        return int(count)
    return solution.count("<<") if "####" in solution else None


def by_length(lengths: Sequence[int], scores: Mapping[str, Sequence[float]]) -> list[dict[str, Any]]:
    groups: list[list[int]] = [[]]
    for _, problems in itertools.groupby(sorted(range(len(lengths)), key=lengths.__getitem__), lengths.__getitem__):
        if len(groups[-1]) * _GROUPS >= len(lengths):
            groups.append([])
        groups[-1] += problems
    if len(groups) > 1 and len(groups[-1]) * _GROUPS < len(lengths):
        groups[-2:] = [groups[-2] + groups[-1]]
    return [
        {
            "lengths": [lengths[group[0]], lengths[group[-1]]],
            "n": len(group),
            "accuracy": {name: fmean(own[index] for index in group) for name, own in scores.items()},
        }
        for group in groups
    ]
