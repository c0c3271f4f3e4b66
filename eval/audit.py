"""Are the thoughts used, and is their reading faithful? Each span is replaced as it ends, and the turn goes on."""

import itertools
from collections.abc import Sequence
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from eval.runner import Outcome, run_task
from eval.statistics import ci95, paired_ci95
from eval.tasks import Task
from hybridlink.episode import Thought
from hybridlink.errors import InputError
from hybridlink.model.hybrid import HybridModel
from hybridlink.model.reading import ThoughtReader
from rollout.engine import Engine
from rollout.options import Generation
from rollout.sequence import Rewrite

FORMAT_VERSION = 1  # of audit.json
INTERVENTIONS = ("removed", "shuffled", "mean", "noise", "swapped", "nearest", "reading")
_MARGIN = 0.05  # a loss of accuracy below this does not count against a reading


class Interventions:
    """Each takes a problem's index, the span's number in its episode, and the span's vectors."""

    def __init__(self, model: HybridModel, intact: Sequence[Outcome], seed: int) -> None:
        self._model, self._reader, self._seed = model, ThoughtReader(model), seed
        spans = (outcome.episode.of_type(Thought) for outcome in intact)
        self._spans = [[thought.latents for thought in own if thought.latents is not None] for own in spans]
        self._thinkers = [index for index, own in enumerate(self._spans) if own]
        if len(self._thinkers) < 2:
            raise InputError(
                f"the model thought latently on {len(self._thinkers)} problems; an audit needs two or more"
            )
        self._spread, self._centre = torch.std_mean(torch.cat([*itertools.chain(*self._spans)]).float(), dim=0)

    def rewrite(self, name: str, problem: int) -> Rewrite:
        numbers = itertools.count()
        return lambda latents: getattr(self, name)(problem, next(numbers), latents).to(latents)

    def removed(self, problem: int, number: int, latents: Tensor) -> Tensor:
        return latents[:0]

    def shuffled(self, problem: int, number: int, latents: Tensor) -> Tensor:
        """No vector keeps its place, if there are two or more."""
        cycle = torch.randperm(len(latents), generator=self._generator(problem, number))
        return latents.index_put((cycle,), latents[cycle.roll(1)])

    def mean(self, problem: int, number: int, latents: Tensor) -> Tensor:
        return latents.mean(0).expand_as(latents)

    def noise(self, problem: int, number: int, latents: Tensor) -> Tensor:
        """Gaussian, with each dimension's mean and spread over all the intact thoughts."""
        return self._centre + self._spread * torch.randn(latents.shape, generator=self._generator(problem, number))

    def swapped(self, problem: int, number: int, latents: Tensor) -> Tensor:
        """From a later problem, and of the same length if any is, so that only the content differs."""
        others = sorted((index for index in self._thinkers if index != problem), key=lambda index: index < problem)
        spans = (self._spans[index][min(number, len(self._spans[index]) - 1)] for index in others)
        return min(spans, key=lambda span: abs(len(span) - len(latents)))

    def nearest(self, problem: int, number: int, latents: Tensor) -> Tensor:
        return self._model.embed_chunks([[reading.nearest[0][0]] for reading in self._reader.read(latents)])

    def reading(self, problem: int, number: int, latents: Tensor) -> Tensor:
        """The decoded chunks, embedded as gold ones are in training. All that the reading omits is lost."""
        return self._model.embed_chunks([reading.ids for reading in self._reader.read(latents)])

    def _generator(self, problem: int, number: int) -> torch.Generator:
        return torch.Generator().manual_seed(hash((self._seed, problem, number)) % 2**32)


def run_audit(engine: Engine, task: Task, options: Generation) -> dict[str, Any]:
    def run(label: str, rewrites: Sequence[Rewrite] = ()) -> list[Outcome]:
        return run_task(engine, task, "hybrid", options, label, rewrites)

    intact = run("intact")
    interventions = Interventions(engine.model, intact, options.seed)
    scores = {"intact": [outcome.score for outcome in intact]}
    for name in INTERVENTIONS:
        rewrites = [interventions.rewrite(name, index) for index in range(len(intact))]
        scores[name] = [outcome.score for outcome in run(name, rewrites)]
    results = {name: compare(own, scores["intact"]) for name, own in scores.items()}
    thought = sum(bool(outcome.episode.latent_steps) for outcome in intact)
    return {"n": len(intact), "with_thoughts": thought, "results": results, "verdicts": verdicts(results)}


def compare(scores: Sequence[float], intact: Sequence[float]) -> dict[str, Any]:
    change = {"change": fmean(scores) - fmean(intact), "change_ci95": paired_ci95(scores, intact)}
    return {"accuracy": fmean(scores), "ci95": ci95(scores), **change}


def verdicts(results: dict[str, dict[str, Any]]) -> dict[str, str]:
    """`no` and a reading's `yes` need an interval that rules out a loss above the margin."""

    def hurts(name: str) -> str:
        low, high = results[name]["change_ci95"]
        return "no" if low > -_MARGIN else "yes" if high < 0 else "unclear"

    if results["intact"]["accuracy"] <= _MARGIN:  # there is nothing to lose
        return dict.fromkeys(("used", "needed", "faithful"), "unclear")
    faithful = {"no": "yes", "yes": "no"}.get(hurts("reading"), "unclear") if hurts("swapped") == "yes" else "unclear"
    return {"used": hurts("swapped"), "needed": hurts("removed"), "faithful": faithful}


def describe(audit: dict[str, Any]) -> str:
    lines = [f"{'latents':<10}{'accuracy (95% CI)':<22}change in points (95% CI)"]
    for name, result in audit["results"].items():
        low, high, least, most = (100 * value for value in (*result["ci95"], *result["change_ci95"]))
        change = "" if name == "intact" else f"{100 * result['change']:+.1f} ({least:+.1f} to {most:+.1f})"
        accuracy = f"{result['accuracy']:.1%} ({low:.1f}-{high:.1f})"
        lines.append(f"{name:<10}{accuracy:<22}{change}".rstrip())
    answers = audit["verdicts"]
    lines += ["", f"{audit['with_thoughts']} of {audit['n']} episodes hold a latent span."]
    lines += [f"Are the thoughts used? {answers['used'].title()}. (Does another problem's span cost accuracy?)"]
    lines += [f"Are they needed? {answers['needed'].title()}. (Does removing them?)"]
    lines += [
        f"Is the reading faithful? {answers['faithful'].title()}. (Does it serve in place of thoughts that are used?)"
    ]
    return "\n".join(lines)
