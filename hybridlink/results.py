"""The results of an evaluation, as the terminal and a model card show them."""

from collections.abc import Sequence
from typing import Any

FORMAT_VERSION = 1  # of summary.json


def results_table(results: Sequence[dict[str, Any]]) -> str:
    """A Markdown table, padded so that it also reads as plain text."""
    rows = [["model", "task", "method", "n", "accuracy (95% CI)", "text", "latent", "passes", "calls"]]
    rows[0] += ["cut off", "unparsed", "seconds"]
    for result in results:
        low, high = result["ci95"]
        rows.append([result["model"], result["task"], result["method"], str(result["n"])])
        rows[-1].append(f"{result['accuracy']:.1%} ({100 * low:.1f}-{100 * high:.1f})")
        rows[-1] += [f"{result[key]:.1f}" for key in ("text_tokens", "latent_steps", "forward_passes", "tool_calls")]
        rows[-1] += [str(result["truncated"]), str(result["unparsed"]), f"{result['seconds']:.0f}"]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)
