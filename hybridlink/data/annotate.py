"""The annotator makes latent the steps that the base model finds predictable, unless a judge wants them in text."""

import functools
import itertools
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import torch

from hybridlink import markup
from hybridlink.config.generation import Span
from hybridlink.data.conversion import Record
from hybridlink.data.io.rows import Row
from hybridlink.data.llm_judge import Judge, JudgeFailed
from hybridlink.data.steps import Outline, Piece
from hybridlink.data.trajectories import parse_trajectory
from hybridlink.errors import InputError
from hybridlink.model.formats import format_of
from hybridlink.model.head import CHUNK_LOGITS
from hybridlink.model.hybrid import HybridModel
from hybridlink.utils.console import log
from hybridlink.utils.journal import Journal
from hybridlink.utils.published import public_settings
from hybridlink.utils.threads import in_order

_CALIBRATION_ROWS = 64
_JUDGE_PATIENCE = 8  # So many failures in a row stop the job.
_QUOTED_CHARS = 500  # The judge sees this much of a tool's result.
_INSTRUCTION = """\
Below is an assistant's work, with its reasoning steps numbered. Routine steps, such as arithmetic, restating and \
recall, will be hidden. A step must stay visible if it makes a choice, changes the plan or finds an error, or if a \
reader could not follow a later choice without it.

{work}

Which steps must stay visible? Reply with only a JSON list of their numbers, such as [2, 5], or [] for none."""

# This is a row, or None if it is dropped, and its counts for the report.
_Labelled = tuple[Record | None, dict[str, int]]


@dataclass
class _Item:
    row: Row
    model: HybridModel
    max_length: int

    @functools.cached_property
    def outline(self) -> Outline | None:
        """Measure the row's steps, or return None if it is too long. A resumed job never asks for a finished row."""
        outline = Outline(parse_trajectory(self.row))
        return outline if measure_entropy(outline, self.model, self.max_length) else None


class Annotator:
    def __init__(self, model: HybridModel, name: str, bounds: Span, max_length: int, judge: Judge | None) -> None:
        self._model, self._bounds, self._judge = model, bounds, judge
        self._name = public_settings({"model": name})["model"]
        self._max_length = min(max_length, model.max_context)
        self._failures = 0

    def run(
        self, rows: Iterable[Row], file: str, threshold: float | None, share: float, journal: Journal
    ) -> Iterator[Record]:
        """Yield the labelled rows. By default, `share` of the first rows' routine steps lie under the threshold."""
        items = (_Item(row, self._model, self._max_length) for row in rows)
        first: list[_Item] = []
        outlines: list[Outline] = []
        while len(outlines) < _CALIBRATION_ROWS and (item := next(items, None)):
            first.append(item)
            outlines += [item.outline] if item.outline else []
        if not outlines:
            raise InputError(f"{file}: all {len(first)} rows are over {self._max_length} tokens (--max-length)")
        limit = self._calibrated(outlines, share, file) if threshold is None else threshold

        def work(rest: Iterator[_Item]) -> Iterator[_Labelled]:
            chosen = in_order(lambda pair: self._choose(*pair, limit), ((item.row, item.outline) for item in rest))
            return (self._labelled(*choice, limit) for choice in chosen)

        counts: Counter[str] = Counter()
        for record, own in journal.results(itertools.chain(first, items), work, lambda item: repr(item.row)):
            counts.update(own)
            yield from [record] if record else []
        self._report(counts, file, limit)

    def _calibrated(self, outlines: list[Outline], share: float, file: str) -> float:
        routine = [step for outline in outlines for step in outline.steps if not step.decides]
        entropies = [step.entropy for step in routine if self._tokens(step.text) >= self._bounds.min_steps]
        if not entropies:
            raise InputError(f"{file}: the think blocks of the first {len(outlines)} rows hold only decisions")
        return float(np.quantile(entropies, share))

    def _tokens(self, text: str) -> int:
        return len(self._model.renderer.encode(text))

    def _choose(self, row: Row, outline: Outline | None, threshold: float) -> tuple[Row, Outline | None, bool | None]:
        """Mark the latent steps. The flag tells whether the judge gave a verdict, or is None if it was not asked."""
        if not outline:
            return row, None, None
        for step in outline.steps:
            step.latent = not step.decides and step.entropy <= threshold
        if not (self._judge and any(step.latent for step in outline.steps)):
            return row, outline, None
        try:
            for step in _visible_steps(outline, self._judge):
                step.latent = False
        except JudgeFailed as error:
            self._failures += 1
            if self._failures >= _JUDGE_PATIENCE:
                raise JudgeFailed(
                    f"{error}; that is {self._failures} rows in a row. The same command resumes"
                ) from None
            log.warning("%s: %s", row.where, error)
            return row, outline, False
        self._failures = 0
        return row, outline, True

    def _labelled(self, row: Row, outline: Outline | None, judged: bool | None, threshold: float) -> _Labelled:
        if not outline:
            return None, {"long": 1}
        outline.fit(self._bounds, self._tokens)
        latent = sum(step.latent for step in outline.steps)
        counts = {"rows": 1, "steps": len(outline.steps), "latent": latent, "bare": int(not latent)}
        counts["unjudged"] = int(judged is False)
        label = {"source": "model-labelled", "entropy_model": self._name, "threshold": threshold}
        label["judge"] = self._judge.model if self._judge and judged else None
        others = {key: value for key, value in row.values.items() if key not in ("rounds", "turns")}
        return json.loads(json.dumps(others, default=str)) | outline.marked().record() | {"span_labels": label}, counts

    def _report(self, counts: Counter[str], file: str, threshold: float) -> None:
        report = f"{counts['rows']} rows model-labelled: {counts['latent']} of {counts['steps']} steps are latent, at "
        report += f"up to {threshold:.3f} nats; {counts['bare']} rows have no span; {counts['long']} more were dropped "
        report += f"as over {self._max_length} tokens"
        if counts["unjudged"]:
            report += f"; the judge gave no verdict on {counts['unjudged']}, which are labelled by entropy alone"
        if not counts["latent"]:
            raise InputError(f"{file}: no step became latent, so raise --share or --threshold: {report}")
        log.info(report)


@torch.no_grad()
def measure_entropy(outline: Outline, model: HybridModel, max_length: int) -> bool:
    """Set each step's mean entropy, given all that precedes it. Return False if the trajectory is too long."""
    renderer, trajectory = model.renderer, outline.trajectory
    form = format_of(renderer, trajectory.format_name)
    ids: list[int] = []
    places: dict[Piece, slice] = {}  # Each slice holds the positions that predict a piece's tokens.
    for turn, number, pieces in outline.rounds():
        texts = [piece.text for piece in pieces]
        if number == 0:
            prompt = (
                renderer.follow_up(turn.question, ids[-1])
                if ids
                else form.first_prompt(turn.question or None, trajectory.system, trajectory.schemas)
            )
            ids += prompt.ids
            texts[0] = texts[0].removeprefix(markup.THINK) if prompt.opens_think else texts[0]
        for piece, text in zip(pieces, texts, strict=True):
            start = len(ids)
            ids += renderer.encode(text)
            places[piece] = slice(start - 1, len(ids) - 1)
        ending, results = turn.rounds[number].ending(form)
        ids += ending + [token for segment in results for token in segment.ids]
    if len(ids) > max_length:
        return False
    if outline.steps:
        needed = torch.tensor(ids[: places[outline.steps[-1]].stop], device=model.device)
        hidden = model.hidden(model.embed(needed), [len(needed)])
        for piece in outline.steps:
            chunks = hidden[places[piece]].split(max(1, CHUNK_LOGITS // renderer.size))
            entropies = [torch.special.entr(model.head.logits(chunk).softmax(-1)).sum(-1) for chunk in chunks]
            piece.entropy = torch.cat(entropies).mean().item()
    return True


def _visible_steps(outline: Outline, judge: Judge) -> list[Piece]:
    numbers = {step: number for number, step in enumerate(outline.steps, 1)}
    lines = []
    for turn, number, pieces in outline.rounds():
        lines += [f"User: {turn.question}"] if number == 0 else []
        lines += [(f"[{numbers[piece]}] " if piece.is_step else "") + piece.text.strip() for piece in pieces]
        step = turn.rounds[number]
        lines += [markup.json_call(call.tool, call.arguments) for call in step.calls if not step.call]
        lines += [markup.wrap_result(output[:_QUOTED_CHARS]) for output in step.outputs]
    reply = judge(_INSTRUCTION.format(work="\n".join(filter(None, lines))))
    lists = re.findall(r"\[[\d\s,\"]*\]", reply)
    chosen = {int(number) for number in re.findall(r"\d{1,9}", lists[-1] if lists else "")}
    if not lists or not chosen <= {*numbers.values()}:
        raise JudgeFailed(f"the judge's reply is not a list of step numbers: {reply[:80]!r}")
    return [step for step, number in numbers.items() if number in chosen]
