"""This module reduces the records of a run's episodes to its result."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean

from eval.statistics import ci95, pass_at, pass_hat
from hybridlink.utils.results import Record, kv_positions
from rewards.failures import with_floor

_COUNTS = ("text_tokens", "latent_steps", "forward_passes", "tool_calls", "kv_positions", "merged_tokens")


def counted_scores(records: Sequence[Record]) -> list[float]:
    """Return each episode's score. One that could not be scored gets 0, or the run's lowest reward if that is less."""
    return with_floor([None if "environment_failure" in record else record["score"] for record in records])


def mean_count(records: Iterable[Record], name: str) -> float | None:
    """Return the mean of a count, or None if an endpoint did not report it for every episode."""
    counts = [_count(record, name) for record in records]
    return None if None in counts else fmean(count or 0 for count in counts)


def summarise(records: Sequence[Record]) -> Record:
    """Samples of one problem are not independent, so the interval is over problems."""
    by_problem = defaultdict(list)
    for record, score in zip(records, counted_scores(records), strict=True):
        by_problem[record["index"]].append(score)
    problems = list(by_problem.values())
    samples = len(problems[0])
    ks = sorted({samples, *(2**power for power in range(samples.bit_length()))})
    passed = [sum(score >= 1 for score in scores) for scores in problems]
    metrics = sorted({name for record in records for name in record.get("metrics", ())})
    remote = "prompt_tokens" in records[0]  # Only an endpoint's episodes have that count.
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
        **{name: mean_count(records, name) for name in _COUNTS},
        **({"prompt_tokens": mean_count(records, "prompt_tokens")} if remote else {}),
        "thought_latently": None if remote else fmean(record["latent_steps"] > 0 for record in records),
        "thought_and_acted": None if remote else fmean(map(_thought_and_acted, records)),
    }


def tool_failed(record: Record) -> bool:
    """Say whether a tool or the environment broke in this episode."""
    return _has_call(record, "failed") or "environment_failure" in record


def _count(record: Record, name: str) -> float | None:
    """Not every stored record has `kv_positions` and `merged_tokens`."""
    return kv_positions(record) if name == "kv_positions" and name not in record else record.get(name, 0)


def _truncated(record: Record) -> bool:
    return record["end_reason"] not in ("eos", "invalid:environment")


def _has_call(record: Record, status: str) -> bool:
    return any(call["status"] == status for call in record["calls"])


def _excused(record: Record) -> bool:
    return _truncated(record) or record["prediction"] is None or tool_failed(record)


def _thought_and_acted(record: Record) -> bool:
    return any(span["exit"] == "anchor" for span in record["spans"]) and _has_call(record, "ok")
