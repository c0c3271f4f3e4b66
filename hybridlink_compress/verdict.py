"""The verdict sets each method beside the baseline, and says which one to deploy."""

from collections.abc import Sequence
from statistics import fmean

from eval.reports.comparison import change_in_points, compare_runs
from eval.runner.folder import Run
from eval.runner.methods import DRAFT_METHODS
from hybridlink.utils.results import Record, variant

_MARGIN, _MARGIN_SHARE = 0.05, 0.25  # A tolerable loss is under 5 points, and under a quarter of the baseline's score.
_WORTH_A_CHANGE = 1.1  # A method must be this many times as fast as the baseline.
_ADVICE = {
    "baseline": "the model as it is",
    "no_thought": "the model as it is, told not to think",
    "concise": "the model as it is, told to be concise",
    "ngram": "the model as it is, with n-gram speculative decoding, which needs no training",
    "verified": "the link's verified drafts, on the unchanged backbone",
    "hybrid": "merged thoughts",
}


def against_baseline(measured: Sequence[tuple[Record, Run]]) -> list[Record]:
    """Add to each result its paired change and its savings. The baseline comes first."""
    (baseline, baseline_run), *others = measured
    ended = [key for key, record in baseline_run.episodes.items() if record["end_reason"] == "eos"]
    results = [baseline]
    for (result, run), pair in zip(others, compare_runs((run.label, run.episodes) for _, run in measured), strict=True):
        added = {key: pair[key] for key in ("change", "change_ci95")}
        for name, cost in {"fewer_passes": "forward_passes", "fewer_kv": "kv_positions", "speedup": "seconds"}.items():
            added[name] = _ratio(baseline[cost], result[cost])
        if result["method"] in DRAFT_METHODS:
            replies = ((record["output"], run.episodes[key]["output"]) for key, record in baseline_run.episodes.items())
            added["identical"] = fmean(before == after for before, after in replies)
            passes = (sum(own.episodes[key]["forward_passes"] for key in ended) for own in (baseline_run, run))
            added["fewer_passes_ended"] = _ratio(*passes)
        results.append(result | added)
    return results


def reasoning_line(share: float) -> str:
    return f"Reasoning is {share:.0%} of this model's output. Only that part can be merged; drafts speed up all of it."


def verdict(
    results: Sequence[Record], reasoning: float, confidence: float | None, level: bool, agreement: bool
) -> Record:
    """Choose the fastest method that keeps the baseline's score.

    Drafts keep it by construction. Any other method must rule out a real loss on the test, and merged thoughts
    compete only at the stored `confidence`, and only if that was `level` with the baseline on validation.
    """
    baseline, *others = results
    margin = min(_MARGIN, _MARGIN_SHARE * abs(baseline["accuracy"]))
    chosen = next((result for result in others if result["confidence"] == confidence is not None), None)
    eligible = [result for result in others if result["method"] != "hybrid" or (level and result is chosen)]
    safe = [result for result in eligible if result["method"] in DRAFT_METHODS or result["change_ci95"][0] > -margin]
    fast = [result for result in safe if result["speedup"] >= _WORTH_A_CHANGE]
    best = max(fast, key=lambda result: result["speedup"], default=baseline)

    measure = "agreement" if agreement else "reward" if baseline["scorer"] == "reward" else "accuracy"
    lines = [
        reasoning_line(reasoning),
        f"The table has {baseline['n']} unseen prompts. Passes are those of one sequence alone, and seconds are the "
        f"mean of {baseline['timed']} replies generated one at a time on {baseline['device']}.",
    ]
    if agreement:
        lines.append(f"With no answers, the {baseline['scorer']} scorer compares replies with the model's own.")
    for result in others:
        if result["method"] == "verified":
            lines.append(
                f"Verified drafts gave the baseline's very reply on {result['identical']:.1%} of the prompts, in "
                f"{result['fewer_passes']:.2f} times fewer passes ({result['fewer_passes_ended']:.2f} where the "
                "reply ended by itself)."
            )
    if chosen is None:
        lines.append("No reply had reasoning before its answer, so no merged thoughts were trained.")
    elif not level:
        lines.append(
            f"Merged thoughts lost on validation at every confidence, so the highest is stored: {confidence:g}."
        )
    else:
        outcome = "rules out" if chosen in safe else "does not rule out"
        lines.append(
            f"The stored confidence is {confidence:g}, the lowest that lost nothing on validation. The test {outcome} "
            f"a loss of {100 * margin:.1f} points there. It takes {chosen['fewer_kv']:.2f} times fewer KV positions, "
            "which drafts cannot save, and which count in large batches."
        )
    if best is baseline:
        reason = f"nothing that surely keeps its {measure} is {_WORTH_A_CHANGE} times as fast"
    else:
        reason = (
            f"{best['speedup']:.2f} times as fast for one sequence, in {best['fewer_passes']:.2f} times fewer passes"
        )
    lines.append(f"Deploy {_ADVICE[best['method']]} ({variant(best)}): {reason}.")
    found = {"deploy": best["method"], "confidence": confidence, "reasoning_share": reasoning, "measure": measure}
    return found | {"lines": lines, "table": _table(results, measure)}


def _table(results: Sequence[Record], measure: str) -> list[list[str]]:
    rows = [["method", measure, "change in points (95% CI)", "cut off", "passes", "KV positions", "seconds"]]
    costs = ("fewer_passes", "fewer_kv", "speedup")
    for result in results:
        figures = (
            f"{result['forward_passes']:.1f}",
            f"{result['kv_positions']:.1f}",
            f"{result['seconds'] / result['timed']:.2f}",
        )
        savings = [f" ({result[cost]:.2f}x)" if cost in result else "" for cost in costs]
        change = change_in_points(result) if "change" in result else ""
        rows.append([variant(result), f"{result['accuracy']:.1%}", change, str(result["truncated"])])
        rows[-1] += map(str.__add__, figures, savings)
    return rows


def _ratio(before: float, after: float) -> float:
    return before / after if after else 1.0
