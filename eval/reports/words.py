"""A report opens with what its runs show, in sentences, and closes with a few of their episodes."""

import itertools
import re
from collections.abc import Iterator, Sequence
from statistics import fmean

from hybridlink.utils.results import Record, variant
from rollout.transcript import transcript

_USED = {"yes": "are used", "no": "are not used", "unclear": "may or may not be used"}
_WITHHELD = "…"  # This stands for a tool's result, which may be private.


def about_results(results: Sequence[Record], comparisons: Sequence[Record]) -> Iterator[str]:
    """Give the score of each result that is compared with no other, and the paired change of the rest."""
    paired = {(pair["task"], pair["model"], variant(pair)) for pair in comparisons}
    for result in results:
        if (result["task"], result["name"], variant(result)) not in paired:
            passes = result["forward_passes"]
            cost = "" if passes is None else f", in {passes:.1f} forward passes each"
            score = f"{result['accuracy']:.1%} over {result['n']} problems"
            yield f"On {result['task']}, {result['name']} ({variant(result)}) scores {score}{cost}."
    for pair in comparisons:
        (low, high), passes = pair["change_ci95"], pair["forward_passes_change"]
        outcome = f"{100 * abs(pair['change']):.1f} points {'higher' if low > 0 else 'lower'} than"
        outcome = outcome if low > 0 or high < 0 else "neither clearly higher nor lower than"
        own, other = (f"{run['model']} ({variant(run)})" for run in (pair, pair["against"]))
        cost = f", in {abs(passes):.1f} {'more' if passes > 0 else 'fewer'} forward passes a problem" if passes else ""
        yield f"On {pair['task']}, {own} scores {outcome} {other}{cost}."


def about_audit(audit: Record) -> str:
    change = 100 * audit["results"]["swapped"]["change"]
    evidence = f"those of another problem change the score by {change:+.1f} points"
    return f"In the audit ({audit['title']}), the thoughts {_USED[audit['verdicts']['used']]}: {evidence}."


def about_training(rows: Sequence[Record], label: str) -> Iterator[str]:
    """Say how validation moved. An RL run without it gets its training reward, which other prompts move too."""
    kind = "SFT" if "stage" in rows[0] else "RL"
    steps = [row for row in rows if "reward" in row]
    quarter = max(1, len(steps) // 4)
    scores = [row["eval_accuracy"] for row in rows if row.get("eval_accuracy") is not None]
    rewards = [row["eval_reward"] for row in rows if row.get("eval_reward") is not None]
    if len(scores) > 1:
        moved = f"validation accuracy went from {scores[0]:.1%} to {scores[-1]:.1%}"
        if len(rewards) > 1 and rewards != scores:
            moved += f", and the validation reward from {rewards[0]:.2f} to {rewards[-1]:.2f}"
        yield f"In {kind}{label}, {moved}."
    elif len(steps) > 1:
        first, last = (fmean(row["reward"] for row in part) for part in (steps[:quarter], steps[-quarter:]))
        yield (
            f"In RL{label}, the reward went from {first:.2f} to {last:.2f}. Each step has other prompts, so only "
            "validation would show whether the agent changed."
        )
    flat, groups = (sum(row.get(key, 0) for row in steps[-quarter:]) for key in ("zero_variance_groups", "groups"))
    if 2 * flat > groups > 0:
        yield f"At the end of RL{label}, {flat} of {groups} groups had equal rewards, and so no advantage."


def examples(records: Sequence[Record], score: str, source: str, count: int) -> list[tuple[str, str]]:
    """Return headings and transcripts, in turn of the episodes with the highest and the lowest `score`."""
    scored = [record for record in records if record.get(score) is not None]
    best, worst = (sorted(scored, key=lambda record: sign * record[score]) for sign in (-1, 1))
    in_turn = {id(record): record for record in itertools.chain.from_iterable(zip(best, worst, strict=True))}
    return [
        (f"{source}: {score} {record[score]:.3g}, end: {record['end_reason']}", transcript(_without_results(record)))
        for record in itertools.islice(in_turn.values(), max(count, 0))
    ]


def _without_results(record: Record) -> Record:
    output = re.sub(r"(?s)<result>.*?</result>", f"<result>{_WITHHELD}</result>", record["output"])
    plain = [{"role": "user", "content": record["question"]}, {"role": "assistant", "content": output}]
    messages = [
        message | {"content": _WITHHELD} if message["role"] == "tool" else message
        for message in record.get("messages", plain)
    ]
    return record | {"messages": messages}
