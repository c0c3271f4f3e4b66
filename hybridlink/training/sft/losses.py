"""The losses of the stages.

Each returns sums. The trainer divides them by the counts of the whole update, over all ranks and accumulation steps,
so the result does not depend on how a batch is split.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from hybridlink.episode import Episode, Thought
from hybridlink.model.hybrid import AgentConfig, HybridModel
from hybridlink.model.layout import Layout, Slot
from hybridlink.model.rounds import self_condition
from hybridlink.training.throughput import FlopCounter

EXIT_WEIGHT = 2.0
MSE_WEIGHT = 0.2


class Terms(NamedTuple):
    """Sums, or the counts that divide them."""

    text: Tensor | float = 0.0  # weighted cross-entropy
    link: Tensor | float = 0.0  # link error at every latent step and exit
    exit: Tensor | float = 0.0  # link error at the exits once more
    decoder: Tensor | float = 0.0  # cross-entropy of a dense thought's reading
    teacher: Tensor | float = 0.0  # in self-distillation, cross-entropy with the spans as text
    distillation: Tensor | float = 0.0  # distance from the teacher's states


class Loss(Protocol):
    def counts(self, episodes: Sequence[Episode]) -> Terms: ...

    def flops(self, counter: FlopCounter, episodes: Sequence[Episode]) -> float:
        """Of the forward passes."""

    def __call__(self, model: HybridModel, episodes: Sequence[Episode]) -> Terms: ...


@dataclass(frozen=True)
class TextLoss:
    """Stage 1, and the text-only baseline: every assistant token counts once, span bodies included."""

    shares_prefixes: bool = False  # what a pass's examples begin with, such as a policy and tool schemas, runs once

    def counts(self, episodes: Sequence[Episode]) -> Terms:
        return Terms(text=sum(episode.forward_passes for episode in episodes))

    def flops(self, counter: FlopCounter, episodes: Sequence[Episode]) -> float:
        return counter.forward([episode.length for episode in episodes], int(self.counts(episodes).text))

    def __call__(self, model: HybridModel, episodes: Sequence[Episode]) -> Terms:
        layout = model.lay_out(episodes)
        if self.shares_prefixes:
            return self.terms(model, layout, model.hidden_of(layout))
        return self.terms(model, layout, model.hidden(model.embed(layout.ids), layout.lengths))

    def terms(self, model: HybridModel, layout: Layout, hidden: Tensor) -> Terms:
        return Terms(text=_nll(model, hidden, layout, layout.where(Slot.CHOSEN, Slot.THOUGHT, Slot.EXIT)).sum())


class LinkLoss:
    """Stage 2: the link learns to predict the next gold embedding from the frozen backbone's states.

    With `remember`, each episode's states are computed once, and further epochs cost next to nothing.
    """

    def __init__(self, remember: bool = False) -> None:
        self._states: dict[object, Tensor] | None = {} if remember else None

    def counts(self, episodes: Sequence[Episode]) -> Terms:
        return _span_counts(episodes)

    def flops(self, counter: FlopCounter, episodes: Sequence[Episode]) -> float:
        return counter.forward([_span_reach(one) for one in episodes if _key(one) not in (self._states or ())])

    def __call__(self, model: HybridModel, episodes: Sequence[Episode]) -> Terms:
        return _link_terms(model, self.states(model, episodes), model.lay_out(episodes))

    def inputs(self, model: HybridModel, layout: Layout) -> Tensor:
        return model.embed(layout.ids)

    def states(self, model: HybridModel, episodes: Sequence[Episode]) -> Tensor:
        """Those that predict each latent step and exit."""
        states = {} if self._states is None else self._states
        if new := [episode for episode in episodes if _key(episode) not in states]:
            sizes = [int(_span_counts([episode]).link) for episode in new]
            unseen = model.lay_out(new)
            with torch.no_grad():
                states |= zip(
                    map(_key, new), _span_states(model, unseen, self.inputs(model, unseen)).split(sizes), strict=True
                )
        return torch.cat([states[_key(episode)] for episode in episodes])


class RefitLoss(LinkLoss):
    """The same for dense thoughts. The latent decoder follows the link, and has no gradient to pull it off its targets.

    It reads one step of each episode, since the LM head would otherwise cost many times the rest of an update.
    """

    def __init__(self, tokens_per_thought: int, remember: bool = False) -> None:
        super().__init__(remember)
        self._size = tokens_per_thought

    def counts(self, episodes: Sequence[Episode]) -> Terms:
        sizes = [size for episode in episodes for size in _chunk_sizes(episode)]
        return _span_counts(episodes)._replace(decoder=sum(min(sizes[at] + 1, self._size) for at in _read(episodes)))

    def __call__(self, model: HybridModel, episodes: Sequence[Episode]) -> Terms:
        assert model.link is not None
        layout, read = model.lay_out(episodes), _read(episodes)
        with torch.no_grad():
            targets = self.inputs(model, layout)[layout.where(Slot.THOUGHT, Slot.EXIT)]
        latents = model.link(self.states(model, episodes))
        errors = link_error(latents, targets)
        steps = latents[layout.in_spans(Slot.THOUGHT)][layout.upload(np.array(read, dtype=np.int64))].detach()
        decoder = _decoder_nll(model, layout, steps, [layout.chunks[at] for at in read], self._size)
        return Terms(link=errors.sum(), exit=errors[layout.in_spans(Slot.EXIT)].sum(), decoder=decoder)

    def inputs(self, model: HybridModel, layout: Layout) -> Tensor:
        return _with_chunks(model, layout)


@dataclass(frozen=True)
class SelfConditionedLoss:
    """Stage 3: a second pass reads the link's outputs from the first, and gradients flow through both.

    With more `rounds`, each pass reads those of the one before.
    """

    rounds: int = 1

    def counts(self, episodes: Sequence[Episode]) -> Terms:
        spans = _span_counts(episodes)
        return spans._replace(text=sum(episode.sampled_tokens for episode in episodes) + EXIT_WEIGHT * spans.exit)

    def flops(self, counter: FlopCounter, episodes: Sequence[Episode]) -> float:
        lengths = [*_round_lengths(episodes, self.rounds), *(episode.length for episode in episodes)]
        return counter.forward(lengths, sum(episode.text_tokens for episode in episodes))

    def __call__(self, model: HybridModel, episodes: Sequence[Episode]) -> Terms:
        layout = model.lay_out(episodes)
        gold = self.inputs(model, layout)
        return self.terms(model, layout, gold, self.states(model, layout, gold))

    def inputs(self, model: HybridModel, layout: Layout) -> Tensor:
        return model.embed(layout.ids)

    def states(self, model: HybridModel, layout: Layout, gold: Tensor) -> Tensor:
        if self.rounds > 1:
            return self_condition(model, layout, gold, self.rounds)
        return _second_pass(model, layout, gold, gold.detach())

    def terms(self, model: HybridModel, layout: Layout, gold: Tensor, hidden: Tensor) -> Terms:
        text = _exit_weighted_nll(model, hidden, layout, layout.where(Slot.CHOSEN, Slot.EXIT))
        return _link_terms(model, hidden[layout.where(Slot.THOUGHT, Slot.EXIT) - 1], layout)._replace(text=text)


@dataclass(frozen=True)
class DenseLoss:
    """Stages 2 and 3 for dense thoughts. The backbone has yet to learn to read chunks, so it trains in both.

    At a latent step the LM head learns the chunk's first token, which keeps it from choosing the exit there.
    """

    tokens_per_thought: int
    self_conditioned: bool
    rounds: int = 1
    shares_prefixes: bool = False  # on gold chunks only

    def counts(self, episodes: Sequence[Episode]) -> Terms:
        spans = _span_counts(episodes)
        text = sum(episode.forward_passes for episode in episodes) + (EXIT_WEIGHT - 1) * spans.exit
        sizes = (size for episode in episodes for size in _chunk_sizes(episode))
        return spans._replace(text=text, decoder=sum(min(size + 1, self.tokens_per_thought) for size in sizes))

    def flops(self, counter: FlopCounter, episodes: Sequence[Episode]) -> float:
        first = counter.forward(_round_lengths(episodes, self.rounds)) if self.self_conditioned else 0
        return first + TextLoss().flops(counter, episodes) + counter.forward([], int(self.counts(episodes).decoder))

    def __call__(self, model: HybridModel, episodes: Sequence[Episode]) -> Terms:
        layout = model.lay_out(episodes)
        gold = self.inputs(model, layout)
        return self.terms(model, layout, gold, self.states(model, layout, gold))

    def inputs(self, model: HybridModel, layout: Layout) -> Tensor:
        return _with_chunks(model, layout)

    def states(self, model: HybridModel, layout: Layout, gold: Tensor) -> Tensor:
        if not self.self_conditioned:
            return model.hidden_of(layout, gold) if self.shares_prefixes else model.hidden(gold, layout.lengths)
        if self.rounds > 1:
            return self_condition(model, layout, gold, self.rounds)
        return _second_pass(model, layout, gold, gold)

    def terms(self, model: HybridModel, layout: Layout, gold: Tensor, hidden: Tensor) -> Terms:
        assert model.link is not None
        spans, is_step = layout.where(Slot.THOUGHT, Slot.EXIT), layout.in_spans(Slot.THOUGHT)
        text = _exit_weighted_nll(model, hidden, layout, layout.where(Slot.CHOSEN, Slot.THOUGHT, Slot.EXIT))
        latents = model.link(hidden[spans - 1])
        errors = link_error(latents, gold[spans].detach())
        decoder = _decoder_nll(model, layout, latents[is_step], layout.chunks, self.tokens_per_thought)
        return Terms(text, errors.sum(), errors[layout.in_spans(Slot.EXIT)].sum(), decoder)


@dataclass(frozen=True)
class PauseLoss:
    """Stages 2 and 3 of the control: as many steps, whose input is always the same vector.

    The LM head learns how long to pause, and nothing of what the span said.
    """

    shares_prefixes: bool = False

    def counts(self, episodes: Sequence[Episode]) -> Terms:
        return Terms(text=TextLoss().counts(episodes).text + (EXIT_WEIGHT - 1) * _span_counts(episodes).exit)

    def flops(self, counter: FlopCounter, episodes: Sequence[Episode]) -> float:
        return TextLoss().flops(counter, episodes)

    def __call__(self, model: HybridModel, episodes: Sequence[Episode]) -> Terms:
        layout = model.lay_out(episodes)
        steps = layout.where(Slot.THOUGHT)
        layout = replace(layout, ids=layout.ids.index_fill(0, steps, model.renderer.latent))
        inputs = model.embed(layout.ids)
        inputs = inputs.index_put((steps,), model.think(inputs[steps]).to(inputs.dtype))
        hidden = model.hidden_of(layout, inputs) if self.shares_prefixes else model.hidden(inputs, layout.lengths)
        return Terms(_exit_weighted_nll(model, hidden, layout, layout.where(Slot.CHOSEN, Slot.THOUGHT, Slot.EXIT)))


def self_conditioned_loss(tokens_per_thought: int, rounds: int = 1) -> SelfConditionedLoss | DenseLoss:
    return DenseLoss(tokens_per_thought, True, rounds) if tokens_per_thought > 1 else SelfConditionedLoss(rounds)


def last_stage_loss(agent_config: AgentConfig) -> Loss:
    return TextLoss() if agent_config.text_only else self_conditioned_loss(agent_config.tokens_per_thought)


def link_error(predicted: Tensor, target: Tensor) -> Tensor:
    predicted, target = predicted.float(), target.float()
    return 1 - F.cosine_similarity(predicted, target, dim=-1) + MSE_WEIGHT * (predicted - target).square().mean(-1)


def _nll(model: HybridModel, hidden: Tensor, layout: Layout, positions: Tensor) -> Tensor:
    return -model.head(hidden[positions - 1], layout.ids[positions], layout.logit_mask[positions])


def _exit_weighted_nll(model: HybridModel, hidden: Tensor, layout: Layout, positions: Tensor) -> Tensor:
    weights = torch.where(layout.slots[positions] == Slot.EXIT, EXIT_WEIGHT, 1.0)
    return (weights * _nll(model, hidden, layout, positions)).sum()


def _with_chunks(model: HybridModel, layout: Layout) -> Tensor:
    return model.embed(layout.ids).index_put((layout.where(Slot.THOUGHT),), model.embed_chunks(layout.chunks))


def _chunk_sizes(episode: Episode) -> list[int]:
    return [size for span in episode.of_type(Thought) for size in span.chunks or [1] * span.steps]


def _read(episodes: Sequence[Episode]) -> list[int]:
    """One latent step of each episode, counted through all. Its length picks it, so no split of a batch changes it."""
    starts = itertools.accumulate((one.latent_steps for one in episodes), initial=0)
    pairs = zip(starts, episodes, strict=False)
    return [start + one.length % one.latent_steps for start, one in pairs if one.latent_steps]


def _decoder_nll(model: HybridModel, layout: Layout, latents: Tensor, chunks: Sequence[list[int]], size: int) -> Tensor:
    """`</latent>` tells the reader where a short chunk ends."""
    assert model.link is not None and model.link.reader is not None
    readings = [[*chunk, model.renderer.end_latent][:size] for chunk in chunks]
    places = [step * size + offset for step, reading in enumerate(readings) for offset in range(len(reading))]
    labels = layout.upload(np.array([token for reading in readings for token in reading], dtype=np.int64))
    states = model.link.reader(latents).flatten(0, 1)[layout.upload(np.array(places, dtype=np.int64))]
    return -model.head(states, labels, torch.zeros_like(labels)).sum()


def _span_counts(episodes: Sequence[Episode]) -> Terms:
    thoughts = [thought for episode in episodes for thought in episode.of_type(Thought)]
    return Terms(link=sum(thought.steps + 1 for thought in thoughts), exit=len(thoughts))


def _second_pass(model: HybridModel, layout: Layout, gold: Tensor, around: Tensor) -> Tensor:
    """`</latent>` keeps its own embedding, as it does in generation; the original replaces that too."""
    latents = model.think(_span_states(model, layout, gold)[layout.in_spans(Slot.THOUGHT), -gold.size(1) :])
    return model.hidden(around.index_put((layout.where(Slot.THOUGHT),), latents.to(gold.dtype)), layout.lengths)


def _round_lengths(episodes: Sequence[Episode], rounds: int) -> list[int]:
    """The positions that precede the last pass. Several rounds run what comes before the first span only once."""
    if rounds == 1:
        return [*map(_span_reach, episodes)]
    before = (itertools.takewhile(lambda part: not isinstance(part, Thought), one.segments) for one in episodes)
    return [
        max(_span_reach(one) - Episode([*own]).length, 1) for one, own in zip(episodes, before, strict=True)
    ] * rounds


def _span_states(model: HybridModel, layout: Layout, embeddings: Tensor) -> Tensor:
    """The states that predict each span's tokens and its exit. Nothing after an episode's last span is computed."""
    predicts_span = np.roll(layout.host_slots >= Slot.THOUGHT, -1)
    ends = np.cumsum(layout.lengths)
    # An episode without a span keeps one position, so that every rank runs the backbone.
    kept = [int(np.flatnonzero(part).max(initial=0)) + 1 for part in np.split(predicts_span, ends[:-1])]
    index = np.concatenate([start + np.arange(size) for start, size in zip(ends - layout.lengths, kept, strict=True)])
    return model.hidden(embeddings[layout.upload(index)], kept)[layout.upload(np.flatnonzero(predicts_span[index]))]


def _span_reach(episode: Episode) -> int:
    """The positions that `_span_states` computes."""
    spans = [index for index, segment in enumerate(episode.segments) if isinstance(segment, Thought)]
    return Episode(episode.segments[: spans[-1] + 1]).length - 1 if spans else 1


def _key(episode: Episode) -> object:
    """An example is a new object each time that it is read from the cache."""
    return getattr(episode, "key", id(episode))


def _link_terms(model: HybridModel, states: Tensor, layout: Layout) -> Terms:
    spans = layout.where(Slot.THOUGHT, Slot.EXIT)
    with torch.no_grad():
        targets = model.embedder(layout.ids[spans])
    assert model.link is not None
    errors = link_error(model.link(states), targets)
    return Terms(link=errors.sum(), exit=errors[layout.in_spans(Slot.EXIT)].sum())
