"""The results of an evaluation, as the terminal and a model card show them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hybridlink.errors import InputError, check_format_version
from hybridlink.files import read_json

FORMAT_VERSION = 1  # of summary.json


def read_results(summary: Path) -> list[dict[str, Any]]:
    values = read_json(summary)
    check_format_version(values.get("format_version"), FORMAT_VERSION, summary)
    try:
        result_rows(values["results"])
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"{summary}: not the summary of an evaluation ({error!r})") from None
    return values["results"]


def result_rows(results: Sequence[dict[str, Any]]) -> list[list[str]]:
    """The header comes first."""
    rows = [["model", "task", "method", "n", "accuracy (95% CI)", "text", "latent", "passes", "calls"]]
    rows[0] += ["cut off", "unparsed", "seconds"]
    for result in results:
        low, high = result["ci95"]
        rows.append([result["model"], result["task"], result["method"], str(result["n"])])
        rows[-1].append(f"{result['accuracy']:.1%} ({100 * low:.1f}-{100 * high:.1f})")
        rows[-1] += [f"{result[key]:.1f}" for key in ("text_tokens", "latent_steps", "forward_passes", "tool_calls")]
        rows[-1] += [str(result["truncated"]), str(result["unparsed"]), f"{result['seconds']:.0f}"]
    return rows


def results_table(results: Sequence[dict[str, Any]]) -> str:
    """A Markdown table, padded so that it also reads as plain text."""
    rows = result_rows(results)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)
