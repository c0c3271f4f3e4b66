"""From the parts' results to `summary.json`, and to the table that a run ends with."""

import operator
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from hybridlink.utils.files import read_json, write_json

Results = dict[str, dict[str, Any]]
Rows = list[tuple[str, float | None, str, float]]  # a target's name, the figure, and what it has to be

_BACKENDS = {"hf": "hf", "split": "vllm", "native": "vllm_native"}  # by part
_TARGETED = ("64", "uneven")  # workloads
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
    if ours and theirs:  # or the two did not do the same work
        losses = parts["sft"]["first_loss"], parts["trl"]["first_loss"]
        checks["sft_loss_is_trls"] = abs(losses[0] - losses[1]) <= 0.01 * losses[1]
        checks["sft_compiled_like_trl"] = parts["sft"]["compile"] == parts["trl"]["compile"]
    return {
        "checks": checks,
        "ratios": ratios,
        "fastest_backend": fastest and _BACKENDS[fastest],
        "targets": _judged(_targets(parts, speeds, ratios, fastest), on_gpu),
        "parts": parts,
    }


def _targets(parts: Results, speeds: dict[str, dict[str, float]], ratios: dict[str, Any], fastest: str | None) -> Rows:
    rows: Rows = []
    for name in _TARGETED:
        share = parts["hf"].get("workloads", {}).get(name, {}).get("share_of_bandwidth")
        rows += [
            (f"fastest_vs_vllm_{name}", speeds[fastest][name] if fastest else None, ">=", 0.9),
            (f"hf_vs_vllm_{name}", speeds["hf"].get(name), ">=", 0.7),
            (f"hf_share_of_bandwidth_{name}", share, ">=", 0.5),
        ]
    rows += [
        ("sft_vs_trl", ratios["sft_vs_trl"], ">=", 1),
        ("sync_seconds", parts["sync"].get("sync_seconds"), "<", 1),
    ]
    for name in ("sft", "rl"):
        estimate, peak = parts[name].get("estimated_gib"), parts[name].get("peak_gib")
        error = abs(estimate / peak - 1) if estimate and peak else None
        rows += [(f"{name}_mfu", parts[name].get("mfu"), ">=", 0.35), (f"{name}_estimate_error", error, "<=", 0.15)]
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
        lines.append(f"  {name:<8}{result['status']}" + (f": {result['error']}" if "error" in result else ""))
        notes = [f"{step}: {path}" for step, path in result.get("paths", {}).items()] + result.get("warnings", [])
        lines += [f"{'':<10}{note}" for note in notes]
    checks = summary["checks"]
    lines.append(f"\n{sum(checks.values())} of {len(checks)} checks passed.")
    lines += [f"  FAILED  {name}" for name, passed in checks.items() if not passed]
    lines += _speed_table(summary["parts"])
    if summary["fastest_backend"]:
        lines.append(f"The fastest of these back ends is {summary['fastest_backend']}.")
    lines.append("\nThe targets are for an H100 or H200:")
    for name, row in summary["targets"].items():
        value = "-" if row["value"] is None else f"{row['value']:.2f}"
        unjudged = "not measured" if row["value"] is None else "not judged on a CPU"
        verdict = {None: unjudged, True: "met", False: "MISSED"}[row["met"]]
        lines.append(f"  {name:<32}{value:>6}  {row['target']:<9}{verdict}")
    return "\n".join(lines)


def _speed_table(parts: Results) -> list[str]:
    timed = {name: result["workloads"] for name, result in parts.items() if result.get("workloads")}
    columns = [*max(timed.values(), key=len, default={})]
    lines = [f"\n{'Forward passes a second':<26}" + "".join(f"{column:>10}" for column in columns)]
    for name, workloads in timed.items():
        lines.append(f"  {name:<24}" + "".join(f"{one['passes_per_second']:>10,.0f}" for one in workloads.values()))
    return lines if timed else []
