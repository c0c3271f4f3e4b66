"""Two runs are compared on the same problems, since pairing takes the problems' difficulty out of the difference."""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any

from eval.runner.folder import Label
from eval.runner.summary import counted_scores, mean_count
from eval.statistics import paired_ci95
from hybridlink.errors import InputError
from hybridlink.utils.results import Record, markdown_table, variant

Problems = dict[str, list[Record]]  # This maps each problem to the records of its samples.
_COST_CHANGES = {"forward_passes_change": "forward_passes", "kv_positions_change": "kv_positions"}


def compare_runs(runs: Iterable[tuple[Label, Mapping[Any, Record]]]) -> list[Record]:
    """Compare each run with the first one on its task, over the problems that both have."""
    firsts: dict[str, tuple[Label, Problems, set[str]]] = {}
    comparisons = []
    for label, episodes in runs:
        records = [record for record in episodes.values() if "scorer" in record]  # The others still await scoring.
        own, scorers = _by_problem(records), {record["scorer"] for record in records}
        first, theirs, their_scorers = firsts.setdefault(label.task, (label, own, scorers))
        if theirs is not own and (shared := [problem for problem in own if problem in theirs]):
            if len(both := sorted(scorers | their_scorers)) > 1:
                raise InputError(f"{label} and {first} do not compare: they are scored by {' and by '.join(both)}")
            against = {"model": first.model, "method": first.method, "confidence": first.confidence}
            difference = _difference([own[problem] for problem in shared], [theirs[problem] for problem in shared])
            comparisons.append(label._asdict() | {"against": against} | difference)
    return comparisons


def comparison_table(comparisons: Sequence[Record]) -> str:
    return markdown_table(comparison_rows(comparisons))


def comparison_rows(comparisons: Sequence[Record]) -> list[list[str]]:
    header = ["task", "run", "against", "n", "change in points (95% CI)", "better", "worse", "in passes", "in KV"]
    rows = [
        [
            pair["task"],
            *(f"{run['model']} ({variant(run)})" for run in (pair, pair["against"])),
            *(str(pair["n"]), change_in_points(pair), str(pair["better"]), str(pair["worse"])),
            *("" if pair[key] is None else f"{pair[key]:+.1f}" for key in _COST_CHANGES),
        ]
        for pair in comparisons
    ]
    return [header, *rows]


def change_in_points(pair: Record) -> str:
    low, high = pair["change_ci95"]
    return f"{100 * pair['change']:+.1f} ({100 * low:+.1f} to {100 * high:+.1f})"


def _by_problem(records: Sequence[Record]) -> Problems:
    problems = defaultdict(list)
    for record, score in zip(records, counted_scores(records), strict=True):
        key = json.dumps([record["id"], record["question"], record["answer"]])
        problems[key].append(record | {"score": score})
    return problems


def _difference(own: list[list[Record]], theirs: list[list[Record]]) -> Record:
    def cost_change(name: str) -> float | None:
        after, before = ([mean_count(samples, name) for samples in run] for run in (own, theirs))
        return None if None in after + before else (sum(filter(None, after)) - sum(filter(None, before))) / len(own)

    scores, others = ([fmean(record["score"] for record in samples) for samples in run] for run in (own, theirs))
    return {
        "n": len(scores),
        "change": fmean(scores) - fmean(others),
        "change_ci95": paired_ci95(scores, others),
        "better": sum(score > other for score, other in zip(scores, others, strict=True)),
        "worse": sum(score < other for score, other in zip(scores, others, strict=True)),
        **{key: cost_change(name) for key, name in _COST_CHANGES.items()},
    }
