"""`data distill` turns an episode into a trajectory, and chooses its spans by how sure the model was of each step."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np
from tokenizers.decoders import DecodeStream

from hybridlink import markup
from hybridlink.config.generation import Span
from hybridlink.data.conversion import Record
from hybridlink.data.io.rows import make_row
from hybridlink.data.problems import Problem
from hybridlink.data.steps import Outline
from hybridlink.data.trajectories import Trajectory, parse_trajectory
from hybridlink.episode import Episode, Text
from hybridlink.errors import InputError
from hybridlink.model.formats import format_of
from hybridlink.model.messages import calls_of, to_messages
from hybridlink.model.renderer import Renderer

_FENCE = "```"


def trace_of(problem: Problem, episode: Episode, answer: str, renderer: Renderer) -> Record | None:
    """Return the row and the surprisal of each reasoning step, or None if an agent could not generate the row."""
    messages = to_messages(episode)[len(episode.segments[0].messages) :]  # type: ignore[union-attr]
    results = (message["content"] for message in messages if message["role"] == "tool")
    rounds: list[dict[str, str]] = []
    for message in (message for message in messages if message["role"] == "assistant"):
        calls, thinking = calls_of(message), message.get("reasoning_content")
        # A reply after a think block only repeats it, and would make the thoughts needless.
        words = "" if thinking and not calls else message["content"].partition("<answer>")[0].strip()
        if not calls and answer.startswith(_FENCE):  # The program is the answer, so it is no part of the reasoning.
            words = words.partition(_FENCE)[0].strip()
        reasoning = markup.escape_tags("\n".join(filter(None, [thinking, words])))
        block = f"{markup.THINK}{reasoning}{markup.END_THINK}" if reasoning else ""
        for call in calls:
            rounds.append(
                {"assistant": block + format_of(renderer, "paper").write([call]), "tool_result": next(results)}
            )
            block = ""
        if not calls:
            rounds.append({"assistant": f"{block}<answer>{answer}</answer>"})
    row = problem.record() | {"rounds": rounds}
    try:
        steps = Outline(_trajectory(row)).steps
    except InputError:
        return None
    return {"row": row, "surprisals": _surprisals([step.text for step in steps], episode, renderer.tokenizer)}


def _trajectory(row: Record) -> Trajectory:
    return parse_trajectory(make_row(row, "a sampled episode"))


def _surprisals(steps: Sequence[str], episode: Episode, tokenizer: Any) -> list[float | None]:
    """Average the sampled log-probs over each step's tokens. A step whose text had to be changed gets None."""
    stream, texts = DecodeStream(skip_special_tokens=False), [*episode.of_type(Text)]
    pieces = [stream.step(tokenizer.backend_tokenizer, token) or "" for text in texts for token in text.ids]
    logprobs = [value for text in texts for value in text.logprobs]
    whole, ends = "".join(pieces), np.cumsum([*map(len, pieces)])
    found: list[float | None] = []
    place = 0
    for step in map(str.strip, steps):
        if (start := whole.find(step, place)) < 0:
            found.append(None)
            continue
        place = start + len(step)
        found.append(-fmean(logprobs[np.searchsorted(ends, start, "right") : np.searchsorted(ends, place) + 1]))
    return found


def label(traces: Sequence[Record], share: float, bounds: Span, renderer: Renderer, model: str) -> list[Record]:
    """As in `data annotate`, decisions stay text, and the most predictable `share` of the rest are latent."""
    outlines = [Outline(_trajectory(trace["row"])) for trace in traces]
    routine = [
        (step, surprisal)
        for outline, trace in zip(outlines, traces, strict=True)
        for step, surprisal in zip(outline.steps, trace["surprisals"], strict=True)
        if surprisal is not None and not step.decides
    ]
    threshold = float(np.quantile([surprisal for _, surprisal in routine] or [0], share))
    for step, surprisal in routine:
        step.latent = surprisal <= threshold
    for outline in outlines:
        outline.fit(bounds, lambda text: len(renderer.encode(text)))
    labels = {"source": "model-labelled", "sampled_from": model, "threshold": threshold}
    return [
        trace["row"] | outline.marked().record() | {"span_labels": labels}
        for trace, outline in zip(traces, outlines, strict=True)
    ]
