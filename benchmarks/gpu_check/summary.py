"""These functions turn the parts' results into `summary.json`, and into the table that a run ends with."""

import operator
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from hybridlink.utils.files import read_json, write_json

Results = dict[str, dict[str, Any]]
Rows = list[tuple[str, float | None, str, float]]  # A row has a target's name, the figure, a sign and a bound.

_BACKENDS = {"hf": "hf", "split": "vllm", "native": "vllm_native"}  # The key is the part.
_TARGETED = ("64", "uneven")  # A back end's ratio is the lower of these workloads'.
SIZES = ("1", "64", "256")  # The lookahead link is timed on these workloads.
_REPLIES = ("text", "ngram", "drafts", "merged")
_FIGURES = {
    "Start": ("start_seconds", "first_token_seconds"),
    "Streaming clients": ("streamed_per_second", "first_token_ms"),
    "A whole RL step": ("step_seconds", "reply_tokens"),
}
_MEETS = {">=": operator.ge, "<=": operator.le, "<": operator.lt}


def write_summary(folder: Path, names: Iterable[str], path: Path) -> None:
    files = sorted((file for name in names if (file := folder / f"{name}.json").exists()), key=_changed)
    results = {file.stem: read_json(file) for file in files}
    device = next((result["device"] for result in reversed(results.values()) if "device" in result), None)
    # A ratio must not mix machines, so what another device left in the folder counts as not run.
    own = {name: result for name, result in results.items() if result.get("device", device) == device}
    summary = summarise({name: own.get(name, {"status": "not run", "checks": {}}) for name in names}, device != "cpu")
    write_json(path, {"format_version": 1, "device": device, "scale": folder.name, **summary})


def _changed(file: Path) -> int:
    return file.stat().st_mtime_ns


def summarise(parts: Results, on_gpu: bool) -> dict[str, Any]:
    """A figure that was not measured is None."""
    checks: dict[str, bool] = {}
    for name, result in parts.items():
        if result["status"] not in ("not run", "not installed"):
            checks |= {f"{name}_ran": result["status"] == "done", **result["checks"]}

    stock = parts["stock"].get("workloads", {})
    speeds = {
        backend: {
            name: figures["passes_per_second"] / stock[name]["passes_per_second"]
            for name, figures in parts[backend].get("workloads", {}).items()
            if name in stock
        }
        for backend in _BACKENDS
    }
    ratios = {f"{backend}_vs_vllm": _least([*map(speeds[backend].get, _TARGETED)]) for backend in _BACKENDS}
    measured = {backend: ratio for backend in _BACKENDS if (ratio := ratios[f"{backend}_vs_vllm"])}
    fastest = max(measured, key=measured.__getitem__, default=None)
    ours, theirs = parts["sft"].get("tokens_per_second"), parts["trl"].get("tokens_per_second")
    ratios["sft_vs_trl"] = ours / theirs if ours and theirs else None
    ratios |= {f"{backend}_vs_vllm_{name}": value for backend in _BACKENDS for name, value in speeds[backend].items()}
    ratios |= _comparisons(parts)
    if ours and theirs:  # This check tells whether the two did the same work.
        losses = parts["sft"]["first_loss"], parts["trl"]["first_loss"]
        checks["sft_loss_is_trls"] = abs(losses[0] - losses[1]) <= 0.01 * losses[1]
    return {
        "checks": checks,
        "ratios": ratios,
        "fastest_backend": fastest and _BACKENDS[fastest],
        "targets": _judged(_targets(parts, ratios), on_gpu),
        "parts": parts,
    }


def _comparisons(parts: Results) -> dict[str, float | None]:
    """Return the ratios of the parts that run the cycle model. Above 1, the first side is the faster."""

    def ratio(first: float | None, second: float | None) -> float | None:
        return first / second if first and second else None

    replies = {name: _speeds(parts[name], "replies", "tokens_per_second") for name in _REPLIES}
    ratios = {
        f"{ours}_vs_{theirs}_{size}": ratio(replies[ours].get(size), replies[theirs].get(size))
        for ours in ("merged", "drafts")
        for theirs in ("text", "ngram")
        for size in SIZES
    }
    ratios["serve_vs_vllm"] = ratio(*(parts[name].get("streamed_per_second") for name in ("serve", "vllm_serve")))
    for name in ("grpo_text", "grpo_merged"):  # Replies may differ by a few tokens, so this is by the token.
        speeds = (
            ratio(parts[side].get("reply_tokens"), parts[side].get("step_seconds")) for side in (name, "trl_grpo")
        )
        ratios[f"{name}_vs_trl"] = ratio(*speeds)
    return ratios


def _targets(parts: Results, ratios: dict[str, Any]) -> Rows:
    least = {
        **{f"native_vs_vllm_{name}": 0.97 for name in ("64", "256", "uneven")},
        **{f"hf_vs_vllm_{name}": 0.85 for name in ("64", "256", "uneven")},
        "merged_vs_text_256": 1.7,
        "sft_vs_trl": 1.4,
        "grpo_text_vs_trl": 1,
        "grpo_merged_vs_trl": 2,
    }
    rows: Rows = [(name, ratios.get(name), ">=", bound) for name, bound in least.items()]
    rows += [
        ("hf_first_token_seconds", parts["hf"].get("first_token_seconds"), "<=", 10),
        ("sync_seconds", parts["sync"].get("sync_seconds"), "<", 1),
    ]
    for name in ("sft", "rl"):
        estimate, peak = parts[name].get("estimated_gib"), parts[name].get("peak_gib")
        error = abs(estimate / peak - 1) if estimate and peak else None
        rows += [(f"{name}_mfu", parts[name].get("mfu"), ">=", 0.4), (f"{name}_estimate_error", error, "<=", 0.15)]
    longest = max((result["seconds"] / 60 for result in parts.values() if "seconds" in result), default=None)
    return [*rows, ("longest_part_minutes", longest, "<", 8)]


def _judged(rows: Rows, on_gpu: bool) -> Results:
    """A CPU's figure neither meets nor misses a target."""
    return {
        name: {
            "value": value,
            "target": f"{sign} {bound}",
            "met": _MEETS[sign](value, bound) if on_gpu and value is not None else None,
        }
        for name, value, sign, bound in rows
    }


def _least(values: list[Any]) -> float | None:
    return None if None in values else min(values)


def report(summary: dict[str, Any]) -> str:
    lines = [f"\nOn {summary['device']}:"]
    for name, result in summary["parts"].items():
        lines.append(f"  {name:<13}{result['status']}" + (f": {result['error']}" if "error" in result else ""))
        notes = [f"{step}: {path}" for step, path in result.get("paths", {}).items()] + result.get("warnings", [])
        lines += [f"{'':<15}{note}" for note in notes]
    checks = summary["checks"]
    lines.append(f"\n{sum(checks.values())} of {len(checks)} checks passed.")
    lines += [f"  FAILED  {name}" for name, passed in checks.items() if not passed]
    parts = summary["parts"]
    lines += _table(
        "Forward passes a second", {name: _speeds(parts[name], "workloads", "passes_per_second") for name in parts}
    )
    lines += _table(
        "Reply tokens a second", {name: _speeds(parts[name], "replies", "tokens_per_second") for name in parts}
    )
    for title, keys in _FIGURES.items():
        lines += _table(title, {name: {key: parts[name][key] for key in keys if key in parts[name]} for name in parts})
    if summary["fastest_backend"]:
        lines.append(f"The fastest of these back ends is {summary['fastest_backend']}.")
    lines.append("\nThe targets are for an H100 or H200:")
    for name, row in summary["targets"].items():
        value = "-" if row["value"] is None else f"{row['value']:.2f}"
        unjudged = "not measured" if row["value"] is None else "not judged on a CPU"
        verdict = {None: unjudged, True: "met", False: "MISSED"}[row["met"]]
        lines.append(f"  {name:<32}{value:>6}  {row['target']:<9}{verdict}")
    return "\n".join(lines)


def _speeds(result: dict[str, Any], group: str, key: str) -> dict[str, float]:
    return {workload: figures[key] for workload, figures in result.get(group, {}).items()}


def _table(title: str, rows: dict[str, dict[str, float]]) -> list[str]:
    widths = {column: max(11, len(column) + 2) for row in rows.values() for column in row}
    lines = [f"\n{title:<26}" + "".join(column.rjust(width) for column, width in widths.items())]
    for name, row in rows.items():
        cells = ((f"{row[column]:,.1f}" if column in row else "-").rjust(width) for column, width in widths.items())
        lines += [f"  {name:<24}" + "".join(cells)] if row else []
    return lines if widths else []
