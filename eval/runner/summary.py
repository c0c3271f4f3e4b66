"""From the records of a run's episodes to its result."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean

from eval.statistics import ci95, pass_at, pass_hat
from hybridlink.utils.results import COUNTS, Record


def _scores_by_problem(records: Iterable[Record]) -> dict[int, list[float]]:
    scores = defaultdict(list)
    for record in records:
        scores[record["index"]].append(record["score"] or 0.0)
    return dict(scores)


def summarise(records: Sequence[Record]) -> Record:
    """Samples of one problem are not independent, so the interval is over problems."""
    problems = list(_scores_by_problem(records).values())
    samples = len(problems[0])
    ks = sorted({samples, *(2**power for power in range(samples.bit_length()))})
    passed = [sum(score >= 1 for score in scores) for scores in problems]
    metrics = sorted({name for record in records for name in record.get("metrics", ())})
    return {
        "n": len(problems),
        "samples": samples,
        "accuracy": fmean(score for scores in problems for score in scores),
        "ci95": ci95([fmean(scores) for scores in problems]),
        "pass_at": {str(k): fmean(pass_at(k, samples, right) for right in passed) for k in ks},
        "pass_hat": {str(k): fmean(pass_hat(k, samples, right) for right in passed) for k in ks},
        "metrics": {name: fmean(record.get("metrics", {}).get(name, 0) for record in records) for name in metrics},
        "wrong": sum(record["score"] == 0 and not _excused(record) for record in records),
        "truncated": sum(map(_truncated, records)),
        "unparsed": sum(record["prediction"] is None and record["end_reason"] == "eos" for record in records),
        "tool_failures": sum(_has_call(record, "failed") for record in records),
        "environment_failures": sum("environment_failure" in record for record in records),
        "unscored": sum(record["score"] is None for record in records),
        **{count: fmean(record[count] for record in records) for count in COUNTS},
        "thought_and_acted": fmean(map(_thought_and_acted, records)),
    }


def tool_failed(record: Record) -> bool:
    """Or its environment."""
    return _has_call(record, "failed") or "environment_failure" in record


def _truncated(record: Record) -> bool:
    return record["end_reason"] not in ("eos", "invalid:environment")


def _has_call(record: Record, status: str) -> bool:
    return any(call["status"] == status for call in record["calls"])


def _excused(record: Record) -> bool:
    return _truncated(record) or record["prediction"] is None or tool_failed(record)


def _thought_and_acted(record: Record) -> bool:
    return any(span["exit"] == "anchor" for span in record["spans"]) and _has_call(record, "ok")
