"""`hybridlink report`: a run's curves and results on one page."""

import argparse
import base64
import io
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from eval.reports.pages import write_page
from hybridlink.errors import InputError
from hybridlink.training.run_folder import RunFolder
from hybridlink.utils.console import log
from hybridlink.utils.results import read_results, result_rows

_SFT_CHARTS = {
    "SFT loss": ("text_loss", "link_loss", "decoder_loss", "eval_loss"),
    "SFT held-out accuracy": ("eval_accuracy",),
}
_RL_CHARTS = {
    "Reward": ("reward",),
    "Accuracy": ("accuracy", "eval_accuracy"),
    "RL loss": ("loss",),
    "Latent share of forward passes": ("latent_share",),
    "Forward passes per episode": ("forward_passes", "text_tokens", "latent_steps"),
    "Tool calls per episode": ("tool_calls",),
    "Log-prob gap": ("logprob_gap",),
}

Record = dict[str, Any]


def report(parser: argparse.ArgumentParser, argv: list[str]) -> None:
    """Plot a run, finished or not. Runs and evaluations in its sub-folders are included."""
    parser.add_argument("run", type=Path)
    parser.add_argument("--out", type=Path, help="default: RUN/report.html")
    args = parser.parse_args(argv)
    folders = [args.run, *sorted(args.run.glob("*/"))]
    runs = {folder: rows for folder in folders if (rows := RunFolder(folder).read("metrics.jsonl"))}
    results = [
        row for folder in folders if (folder / "summary.json").exists() for row in read_results(folder / "summary.json")
    ]
    if not (runs or results):
        raise InputError(f"{args.run}: no metrics.jsonl or summary.json there, or in a folder of it")
    charts: dict[str, str] = {}
    for folder, rows in sorted(runs.items(), key=lambda item: "stage" not in item[1][0]):
        label = "" if folder == args.run else f" ({folder.name})"
        charts |= {name + label: svg for name, svg in _curves(rows)}
    for task in dict.fromkeys(result["task"] for result in results):
        charts[f"Accuracy against forward passes ({task})"] = _trade_off(
            [row for row in results if row["task"] == task]
        )
    out = args.out or args.run / "report.html"
    write_page(out, "report.html", title=str(args.run), charts=charts, table=results and result_rows(results))
    log.info("Wrote %s", out)


def _curves(rows: list[Record]) -> Iterator[tuple[str, str]]:
    """SFT's stages follow each other on one axis."""
    lengths = {row.get("stage"): row["step"] for row in rows}
    starts = {stage: sum([*lengths.values()][:index]) for index, stage in enumerate(lengths)}
    rows = [row | {"step": starts[row.get("stage")] + row["step"]} for row in rows]
    for row in rows:
        if row.get("forward_passes"):
            row["latent_share"] = row["latent_steps"] / row["forward_passes"]
    for name, keys in (_SFT_CHARTS if "stage" in rows[0] else _RL_CHARTS).items():
        lines = {key: [(row["step"], row[key]) for row in rows if row.get(key) is not None] for key in keys}
        if lines := {key: points for key, points in lines.items() if points}:
            yield name, _over_time(lines, [*starts.values()][1:], logarithmic=name == "SFT loss")


def _over_time(lines: dict[str, list[tuple[int, float]]], stages: list[int], logarithmic: bool) -> str:
    def draw(axes: Any) -> None:
        for key, points in lines.items():
            axes.plot(*zip(*points, strict=True), label=key, linewidth=1, marker="." if len(points) < 30 else "")
        for start in stages:
            axes.axvline(start, color="grey", linestyle=":", linewidth=1)
        if logarithmic:
            axes.set_yscale("log", nonpositive="mask")
            axes.yaxis.set_major_formatter("{x:g}")
            axes.minorticks_off()
        axes.xaxis.get_major_locator().set_params(integer=True)
        axes.set_xlabel("step")

    return _chart(draw)


def _trade_off(results: list[Record]) -> str:
    def draw(axes: Any) -> None:
        for result in results:
            accuracy, (low, high) = result["accuracy"], result["ci95"]
            errors = [[max(accuracy - low, 0)], [max(high - accuracy, 0)]]
            label = f"{result['method']}, {result['model'][-20:]}"
            axes.errorbar(result["forward_passes"], accuracy, errors, fmt="o", capsize=3, label=label)
        axes.set(
            xlabel="forward passes per problem", xlim=(0, 1.1 * max(row["forward_passes"] for row in results) or 1)
        )
        axes.set_ylim(-0.03, 1.03)

    return _chart(draw)


def _chart(draw: Callable[[Any], None]) -> str:
    """An SVG, in base64: as an image it can run nothing."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    with rc_context({"text.parse_math": False, "font.size": 9, "axes.spines.top": False, "axes.spines.right": False}):
        figure = Figure(figsize=(4, 3), layout="constrained")
        draw(figure.add_subplot())
        figure.legend(loc="outside lower center", ncols=2, frameon=False, fontsize=8)
        figure.savefig(svg := io.BytesIO(), format="svg")
    return base64.b64encode(svg.getvalue()).decode()
