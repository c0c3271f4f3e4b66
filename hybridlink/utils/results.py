"""This module lays out an evaluation's results for the terminal, a report and a model card."""

from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from hybridlink.errors import InputError, check_format_version
from hybridlink.utils.files import read_json

FORMAT_VERSION = 1  # This is the version of summary.json.
_METRICS = {"math": "", "choice": "", "code": "", "qa": "F1"}  # A scorer of plain accuracy needs no note.

Record = dict[str, Any]


def read_results(summary: Path) -> list[Record]:
    values = read_json(summary)
    check_format_version(values.get("format_version"), FORMAT_VERSION, summary)
    try:
        result_rows(values["results"])
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"{summary}: not the summary of an evaluation ({error!r})") from None
    return values["results"]


def kv_positions(record: Record) -> float:
    """Count the KV positions that an episode generated, or a result's mean. Not every stored record has the sum."""
    return record["text_tokens"] + record["latent_steps"]


def variant(result: Record) -> str:
    """Name a result's method, with the confidence of its merged thoughts if it has any."""
    confidence = result.get("confidence")
    return result["method"] if confidence is None else f"{result['method']} {confidence:g}"


def result_rows(results: Sequence[Record]) -> list[list[str]]:
    """The header comes first. A column that would say nothing of any result is left out."""
    columns = [_cells(result) for result in results]
    header = [name for name in (columns[0] if columns else ()) if any(cells[name] for cells in columns)]
    return [header, *([cells[name] for name in header] for cells in columns)]


def results_table(results: Sequence[Record]) -> str:
    return markdown_table(result_rows(results))


def results_page(results: Sequence[Record]) -> str:
    """Return the table of results and, for several tasks, a second table with their scores side by side."""
    tasks = list(dict.fromkeys(result["task"] for result in results))
    if len(tasks) < 2:
        return results_table(results)
    runs: dict[str, dict[str, float]] = {}
    for result in results:
        runs.setdefault(f"{result['model']} ({variant(result)})", {})[result["task"]] = result["accuracy"]
    fallbacks = {result["task"] for result in results if result.get("fallback")}
    rows = [["task", *runs]]
    for task in tasks:
        name = f"{task} (fallback)" if task in fallbacks else task
        rows.append([name, *(f"{run[task]:.1%}" if task in run else "" for run in runs.values())])
    rows.append(["mean", *(f"{fmean(run.values()):.1%}" if len(run) == len(tasks) else "" for run in runs.values())])
    return f"{results_table(results)}\n\n{markdown_table(rows)}"


def markdown_table(rows: Sequence[Sequence[str]]) -> str:
    """The cells are padded, so that the table also reads as plain text."""
    lines = [[cell.replace("|", "\\|") for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def _count(mean: float | None) -> str:
    """A count that an endpoint did not report is None, and its cell stays empty."""
    return "" if mean is None else f"{mean:.1f}"


def _cells(result: Record) -> dict[str, str]:
    low, high = result["ci95"]
    samples, scorer = result.get("samples", 1), result.get("scorer", "")
    metric = [_METRICS.get(scorer, scorer), "(fallback)" * result.get("fallback", False)]
    metric.append(f"avg@{samples}" * (samples > 1))
    return {
        "model": str(result["model"]),
        "task": str(result["task"]),
        "method": variant(result),
        "n": str(result["n"]),
        "accuracy (95% CI)": f"{result['accuracy']:.1%} ({100 * low:.1f}-{100 * high:.1f})",
        "metric": " ".join(filter(None, metric)),
        "also": ", ".join(f"{name} {value:.1%}" for name, value in result.get("metrics", {}).items()),
        "pass@k": f"{result['pass_at'][str(samples)]:.1%}" if samples > 1 else "",
        "pass^k": f"{result['pass_hat'][str(samples)]:.1%}" if samples > 1 and "pass_hat" in result else "",
        "text": _count(result["text_tokens"]),
        "latent": _count(result["latent_steps"]),
        "passes": _count(result["forward_passes"]),
        "KV": "" if result["latent_steps"] is None else _count(kv_positions(result)),
        "calls": f"{result['tool_calls']:.1f}",
        "cut off": str(result["truncated"]),
        "unparsed": str(result["unparsed"]),
        "tool failures": str(result.get("tool_failures") or ""),
        "environment failures": str(result.get("environment_failures") or ""),
        "unscored": str(result.get("unscored") or ""),
        "seconds": f"{result['seconds']:.1f}" + (f" for {result['timed']}" if result.get("timed") else ""),
        "cost": "" if result.get("cost") is None else f"{result['cost']:.4f}",
    }
