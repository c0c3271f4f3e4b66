"""This module draws the report's figures."""

import io
from collections.abc import Callable, Iterator
from typing import Any

from eval.reports.audits import length_rows
from hybridlink.utils.results import Record

Draw = Callable[[Any], None]  # It draws on matplotlib's axes.

_SFT_CHARTS = {
    "SFT loss": ("text_loss", "link_loss", "decoder_loss", "teacher_loss", "distillation_loss", "eval_loss"),
    "SFT held-out accuracy": ("eval_accuracy",),
}
# A name that ends with an underscore stands for every metric that begins with it.
_RL_CHARTS = {
    "Reward": ("reward", "eval_reward"),
    "Reward functions": ("reward_of_",),
    "Accuracy": ("accuracy", "eval_accuracy", "well_formed"),
    "RL loss": ("loss", "link_loss"),
    "Entropy": ("entropy",),
    "Groups without advantage": ("groups", "zero_variance_groups", "dropped_groups"),
    "Latent share of KV positions": ("latent_share",),
    "Forward passes per episode": ("forward_passes", "kv_positions", "text_tokens", "latent_steps"),
    "Tool calls per episode": ("tool_calls",),
    "Log-prob gap": ("logprob_gap",),
}
TITLES = (*_SFT_CHARTS, *_RL_CHARTS)
_TICK_CHARS = 32  # A longer name would leave its plot no room.
_MARKERS = "os^DvP"  # The marker changes after matplotlib's ten colours.


def render(draw: Draw, file_format: str) -> bytes:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    with rc_context({"text.parse_math": False, "font.size": 9, "axes.spines.top": False, "axes.spines.right": False}):
        figure = Figure(figsize=(4, 3), layout="constrained")
        draw(axes := figure.add_subplot())
        if labels := axes.get_legend_handles_labels()[1]:
            columns = 2 if max(map(len, labels)) < 30 else 1
            figure.set_figheight(2.7 + 0.17 * -(-len(labels) // columns))
            figure.legend(loc="outside lower center", ncols=columns, frameon=False, fontsize=8)
        figure.savefig(image := io.BytesIO(), format=file_format, dpi=200)
    return image.getvalue()


def curves(rows: list[Record]) -> Iterator[tuple[str, Draw]]:
    """SFT's stages follow each other on one axis."""
    lengths = {row.get("stage"): row["step"] for row in rows}
    starts = {stage: sum([*lengths.values()][:index]) for index, stage in enumerate(lengths)}
    rows = [row | {"step": starts[row.get("stage")] + row["step"]} for row in rows]
    for row in rows:
        if positions := row.get("kv_positions") or row.get("forward_passes"):
            row["latent_share"] = row["latent_steps"] / positions
    logged = dict.fromkeys(key for row in rows for key in row)
    for name, wanted in (_SFT_CHARTS if "stage" in rows[0] else _RL_CHARTS).items():
        keys = [key for own in wanted for key in logged if key == own or (own.endswith("_") and key.startswith(own))]
        lines = {key: [(row["step"], row[key]) for row in rows if row.get(key) is not None] for key in keys}
        if lines := {key: points for key, points in lines.items() if points}:
            yield name, _over_time(lines, starts, logarithmic=name == "SFT loss")


def _over_time(lines: dict[str, list[tuple[int, float]]], stages: dict[Any, int], logarithmic: bool) -> Draw:
    def draw(axes: Any) -> None:
        for key, points in lines.items():
            axes.plot(*zip(*points, strict=True), label=key, linewidth=1, marker="." if len(points) < 30 else "")
        steps = [step for points in lines.values() for step, _ in points]
        first, last = min(steps), max(steps)
        for number, (stage, start) in enumerate(stages.items()):
            if start:
                axes.axvline(start, color="grey", linestyle=":", linewidth=1)
            if stage and start <= last:  # The names stand above the plot, on two lines in turn.
                late = start > (first + last) / 2
                place = {
                    "xycoords": axes.get_xaxis_transform(),
                    "textcoords": "offset points",
                    "annotation_clip": False,
                }
                offset = (4 if late else -4, 2 + 9 * (number % 2))
                name = f"{stage} ▾" if late else f"▾ {stage}"
                axes.annotate(name, (max(start, first), 1), offset, ha="right" if late else "left", fontsize=8, **place)
        if logarithmic:
            axes.set_yscale("log", nonpositive="mask")
            axes.yaxis.set_major_formatter("{x:g}")
            axes.minorticks_off()
        elif min(value for points in lines.values() for _, value in points) >= 0:
            top = 1.05 * axes.get_ylim()[1]
            axes.set_ylim(-0.03 * top, top)  # Without zero on the axis, noise would fill the plot.
        axes.xaxis.get_major_locator().set_params(integer=True)
        axes.set_xlabel("step")

    return draw


def trade_off(results: list[Record]) -> Draw:
    """Plot accuracy against forward passes. A line joins the confidences or densities of one checkpoint."""

    def draw(axes: Any) -> None:
        dials: dict[tuple[str, str], list[tuple[float, float]]] = {}
        for number, result in enumerate(results):
            label = result["label"].replace("_", " _", result["label"].startswith("_"))  # A legend hides `_names`.
            if result["forward_passes"] is None:  # An endpoint's accuracy is a line, since its passes are unknown.
                axes.axhline(result["accuracy"], color=f"C{number}", linestyle="--", linewidth=1, label=label)
                continue
            point, errors = (result["forward_passes"], result["accuracy"]), _errors([result], "accuracy", "ci95")
            axes.errorbar(
                *point, errors, color=f"C{number}", fmt=_MARKERS[number // 10 % len(_MARKERS)], capsize=3, label=label
            )
            if result["density"] or result.get("confidence") is not None:
                dials.setdefault((result["model"], result["method"]), []).append(point)
        for points in dials.values():
            axes.plot(*zip(*sorted(points), strict=True), color="grey", linewidth=1, zorder=0)
        most = max(row["forward_passes"] or 0 for row in results)
        axes.set(xlabel="forward passes per problem", xlim=(0, 1.1 * most or 1), ylabel="accuracy")
        axes.set_ylim(bottom=min(0, axes.get_ylim()[0]))

    return draw


def changes(named: list[tuple[str, Record]], label: str) -> Draw:
    """Plot paired differences with their intervals, in points."""

    def draw(axes: Any) -> None:
        records = [record for _, record in named]
        errors = [[100 * value for value in side] for side in _errors(records, "change", "change_ci95")]
        axes.errorbar(
            [100 * record["change"] for record in records], range(len(named)), xerr=errors, fmt="o", capsize=3
        )
        axes.axvline(0, color="grey", linewidth=1)
        axes.set_yticks(range(len(named)), [name[:_TICK_CHARS] for name, _ in named])
        axes.set(xlabel=label, ylim=(len(named) - 0.5, -0.5))

    return draw


def by_chain_length(audit: Record) -> Draw:
    def draw(axes: Any) -> None:
        (measure, _, *names), *rows = length_rows(audit)
        for name in names:
            accuracies = [group["accuracy"][name] for group in audit["by_chain_length"]["groups"]]
            axes.plot([row[0] for row in rows], accuracies, marker="o", linewidth=1, label=name)
        axes.set(xlabel=measure, ylabel="accuracy", ylim=(-0.03, 1.03))

    return draw


def _errors(records: list[Record], value: str, interval: str) -> list[list[float]]:
    return [
        [max(record[value] - record[interval][0], 0) for record in records],
        [max(record[interval][1] - record[value], 0) for record in records],
    ]
