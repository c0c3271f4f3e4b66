"""Two runs on the same problems. Pairing takes the problems' difficulty out of the difference."""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any

from eval.runner.folder import Label
from eval.statistics import paired_ci95
from hybridlink.errors import InputError
from hybridlink.utils.results import Record, markdown_table

Problems = dict[str, list[Record]]  # a problem's scored samples


def compare_runs(runs: Iterable[tuple[Label, Mapping[Any, Record]]]) -> list[Record]:
    """Each run against the first one on its task, over the problems that both have."""
    firsts: dict[str, tuple[Label, Problems]] = {}
    comparisons = []
    for label, episodes in runs:
        own = _by_problem(episodes.values())
        first, theirs = firsts.setdefault(label.task, (label, own))
        if theirs is not own and (shared := [problem for problem in own if problem in theirs]):
            scorers = sorted({problems[shared[0]][0]["scorer"] for problems in (own, theirs)})
            if len(scorers) > 1:
                raise InputError(f"{label} and {first} do not compare: they are scored by {' and by '.join(scorers)}")
            names = label._asdict() | {"against": {"model": first.model, "method": first.method}}
            comparisons.append(names | _difference([own[one] for one in shared], [theirs[one] for one in shared]))
    return comparisons


def comparison_table(comparisons: Sequence[Record]) -> str:
    return markdown_table(comparison_rows(comparisons))


def comparison_rows(comparisons: Sequence[Record]) -> list[list[str]]:
    rows = [["task", "run", "against", "n", "change in points (95% CI)", "better", "worse", "change in passes"]]
    for one in comparisons:
        low, high = one["change_ci95"]
        rows.append([one["task"], *(f"{run['model']} ({run['method']})" for run in (one, one["against"]))])
        rows[-1] += [str(one["n"]), f"{100 * one['change']:+.1f} ({100 * low:+.1f} to {100 * high:+.1f})"]
        rows[-1] += [str(one["better"]), str(one["worse"]), f"{one['forward_passes_change']:+.1f}"]
    return rows


def _by_problem(records: Iterable[Record]) -> Problems:
    problems = defaultdict(list)
    for record in records:
        if record["score"] is not None:
            problems[json.dumps([record["id"], record["question"], record["answer"]])].append(record)
    return problems


def _difference(own: list[list[Record]], theirs: list[list[Record]]) -> Record:
    def means(key: str) -> list[list[float]]:
        return [[fmean(record[key] for record in samples) for samples in run] for run in (own, theirs)]

    (scores, others), (passes, other_passes) = means("score"), means("forward_passes")
    return {
        "n": len(scores),
        "change": fmean(scores) - fmean(others),
        "change_ci95": paired_ci95(scores, others),
        "better": sum(score > other for score, other in zip(scores, others, strict=True)),
        "worse": sum(score < other for score, other in zip(scores, others, strict=True)),
        "forward_passes_change": fmean(passes) - fmean(other_passes),
    }
