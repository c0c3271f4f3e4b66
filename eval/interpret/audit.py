"""An audit tests whether thoughts are used and read faithfully. It replaces each span as it ends, and goes on."""

import itertools
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Any, NamedTuple

import torch
from torch import Tensor

from eval.interpret.chain_lengths import by_length, stated_lengths
from eval.reports.audits import CONTROL
from eval.runner.in_memory import Outcome, Runner
from eval.statistics import ci95, paired_ci95
from hybridlink.episode import Thought
from hybridlink.errors import InputError, RunStopped
from hybridlink.model.checkpoint import load_description, load_link, locate, read_agent_config
from hybridlink.model.hybrid import HybridModel
from hybridlink.model.links.paper import HybridLink
from hybridlink.model.reading import ThoughtReader
from hybridlink.utils.journal import Journal
from rewards.failures import with_floor
from rollout.engine.async_engine import AsyncEngine
from rollout.engine.sequence import Rewrite
from rollout.loading import open_engine
from rollout.options import Generation

INTERVENTIONS = ("removed", "shuffled", "mean", "noise", "swapped", "nearest", "reading")
_MARGIN = 0.05  # An intervention does not hurt if its loss of accuracy is surely below this.


class Place(NamedTuple):
    problem: int
    agent: str
    number: int  # This counts the spans of that agent's turn.


class Interventions:
    """Each intervention takes a span's place and its vectors [steps, hidden], and returns the vectors to use."""

    def __init__(self, model: HybridModel, intact: Sequence[Outcome], seed: int) -> None:
        self._model, self._reader, self._seed = model, ThoughtReader(model), seed
        self._spans: dict[str, dict[int, list[Tensor]]] = {}  # The keys are a team member, and then a problem.
        for problem, outcome in enumerate(intact):
            for turn in outcome.episode.turns():
                if spans := [thought.latents for thought in turn.of_type(Thought) if thought.latents is not None]:
                    self._spans.setdefault(turn.agent, {})[problem] = spans
        thinkers = len({problem for own in self._spans.values() for problem in own})
        if thinkers < 2:
            raise InputError(f"the model thought latently on {thinkers} problems; an audit needs two or more")
        vectors = torch.cat([span for own in self._spans.values() for spans in own.values() for span in spans])
        self._spread, self._centre = torch.std_mean(vectors.float(), dim=0)

    @property
    def members(self) -> list[str]:
        """Name the team's members who thought latently."""
        return [name for name in self._spans if name]

    def rewrite(self, name: str, problem: int, only: str | None = None) -> Rewrite:
        """`only` names the one member whose spans are replaced."""
        numbers: dict[str, Iterator[int]] = defaultdict(itertools.count)

        def replace(agent: str, latents: Tensor) -> Tensor:
            if only not in (None, agent):
                return latents
            return getattr(self, name)(Place(problem, agent, next(numbers[agent])), latents).to(latents)

        return replace

    def removed(self, place: Place, latents: Tensor) -> Tensor:
        return latents[:0]

    def shuffled(self, place: Place, latents: Tensor) -> Tensor:
        """No vector keeps its place, if there are two or more."""
        cycle = torch.randperm(len(latents), generator=self._generator(place))
        return latents.index_put((cycle,), latents[cycle.roll(1)])

    def mean(self, place: Place, latents: Tensor) -> Tensor:
        return latents.mean(0).expand_as(latents)

    def noise(self, place: Place, latents: Tensor) -> Tensor:
        """The noise is Gaussian, with each dimension's mean and spread over all the intact thoughts."""
        return self._centre + self._spread * torch.randn(latents.shape, generator=self._generator(place))

    def swapped(self, place: Place, latents: Tensor) -> Tensor:
        """Take a later problem's span, of the same length if there is one, so that only the content differs."""
        others = ((index, spans) for index, spans in self._spans.get(place.agent, {}).items() if index != place.problem)
        spans = ((index < place.problem, own[min(place.number, len(own) - 1)]) for index, own in others)
        return min(spans, key=lambda item: (abs(len(item[1]) - len(latents)), item[0]), default=(False, latents))[1]

    def nearest(self, place: Place, latents: Tensor) -> Tensor:
        return self._model.embed_chunks([[reading.nearest[0][0]] for reading in self._reader.read(latents)])

    def reading(self, place: Place, latents: Tensor) -> Tensor:
        """Embed the decoded chunks as training embeds gold ones, so that whatever the reading omits is lost."""
        return self._model.embed_chunks([reading.ids for reading in self._reader.read(latents)])

    def _generator(self, place: Place) -> torch.Generator:
        return torch.Generator().manual_seed(zlib.crc32(repr((self._seed, *place)).encode()))


def check_control(name: str, options: Generation) -> None:
    """Refuse a model that is not a pause control, before the audit spends its time."""
    if options.team:
        raise InputError("--control is for a trained agent, not for a --team")
    agent_config = read_agent_config(folder := locate(name))
    config, tokenizer = load_description(folder)
    width = config.get_text_config().hidden_size
    link = agent_config and load_link(folder, tokenizer, width, agent_config)
    if not (agent_config and isinstance(link, HybridLink) and link.is_pause):
        raise InputError(f"--control {name} is not a pause control; train one with `pause_tokens: true`")
    agent_config.with_density(None, options.density)


def run_audit(
    engine: AsyncEngine,
    runner: Runner,
    journal: Journal,
    control: str | None = None,
    names: Sequence[str] = INTERVENTIONS,
) -> dict[str, Any]:
    """Run the task intact and under each intervention. A resumed audit runs it intact again, for the vectors."""

    def scores_with(label: str) -> list[float | None]:
        if control and label == CONTROL:
            engine.core.sleep()
            return _scores(label, runner.run(open_engine(control, runner.options), label))
        name, _, member = label.partition(": ")
        rewrites = [interventions.rewrite(name, index, member or None) for index in range(len(intact))]
        return _scores(label, runner.run(engine, label, rewrites))

    lengths, intact = stated_lengths(runner.task), runner.run(engine, "intact")
    measured = {"intact": _scores("intact", intact)}
    interventions = Interventions(engine.model, intact, runner.options.seed)
    merged = any(thought.merged for outcome in intact for thought in outcome.episode.of_type(Thought))
    names = [name for name in names if not (merged and name == "reading")]  # It would give back the same vectors.
    labels = [*names, *(f"swapped: {member}" for member in interventions.members), *[CONTROL] * bool(control)]
    measured |= zip(labels, journal.results(labels, lambda rest: map(scores_with, rest)), strict=True)
    floor = min(0.0, *(min(with_floor(arm)) for arm in measured.values()))  # It is the same for all interventions.
    scores = {label: with_floor(arm, floor) for label, arm in measured.items()}
    results = {label: compare(arm, scores["intact"]) for label, arm in scores.items()}
    thought = sum(bool(outcome.episode.latent_steps) for outcome in intact)
    found = {
        "n": len(intact),
        "with_thoughts": thought,
        "merged": merged,
        "failures": sum(arm.count(None) for arm in measured.values()),
        "results": results,
        "verdicts": verdicts(results),
    }
    groups = by_length(lengths or [outcome.episode.latent_steps for outcome in intact], scores)
    measure = "steps of the solution" if lengths else "latent steps when intact"
    return found | {"control": control, "by_chain_length": {"measure": measure, "groups": groups}}


def _scores(label: str, outcomes: Sequence[Outcome]) -> list[float | None]:
    """An episode whose environment or reward function broke has no score."""
    if all(outcome.episode.failure for outcome in outcomes):
        raise RunStopped(f"{label}: the environment failed in every episode, first in {outcomes[0].episode.failure}")
    return [None if outcome.episode.failure else outcome.score for outcome in outcomes]


def compare(scores: Sequence[float], intact: Sequence[float]) -> dict[str, Any]:
    change = {"change": fmean(scores) - fmean(intact), "change_ci95": paired_ci95(scores, intact)}
    return {"accuracy": fmean(scores), "ci95": ci95(scores), **change}


def verdicts(results: dict[str, dict[str, Any]]) -> dict[str, str]:
    """`no` and a reading's `yes` need an interval that rules out a loss above the margin."""

    def hurts(name: str) -> str:
        low, high = results[name]["change_ci95"]
        return "no" if low > -_MARGIN else "yes" if high < 0 else "unclear"

    tests = {"used": "swapped", "needed": "removed", "faithful": "reading"}
    tests |= {name.replace("swapped", "used", 1): name for name in results if name.startswith("swapped: ")}
    found = {key: hurts(name) for key, name in (tests | {"beats_pause": CONTROL}).items() if name in results}
    if results["intact"]["accuracy"] <= _MARGIN:  # There may be nothing to lose, so only a loss says something.
        found = {key: "unclear" if answer == "no" else answer for key, answer in found.items()}
    if "faithful" in found:
        opposite = {"no": "yes", "yes": "no"} if found["used"] == "yes" else {}
        found["faithful"] = opposite.get(found["faithful"], "unclear")
    return found
