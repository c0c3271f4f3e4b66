"""This module has the text loss and the losses of the paper's link.

Each loss returns sums. The trainer divides them by the counts of the whole update, over all ranks and accumulation
steps, so the result does not depend on how a batch is split.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from hybridlink.episode import Episode, Thought
from hybridlink.model.hybrid import HybridModel
from hybridlink.model.layout import Layout, Slot
from hybridlink.training.paper_link import decoder_loss, link_error
from hybridlink.training.rounds import round_lengths, think_in_rounds
from hybridlink.training.throughput import FlopCounter

EXIT_WEIGHT = 2.0
_WRITTEN = (Slot.CHOSEN, Slot.THOUGHT, Slot.EXIT)


class Terms(NamedTuple):
    """These are the sums of a loss's terms, or the counts that divide them."""

    text: Tensor | float = 0.0  # the weighted cross-entropy of the backbone
    link: Tensor | float = 0.0  # the link's error at every latent step and exit
    exit: Tensor | float = 0.0  # the link's error at the exits, once more
    decoder: Tensor | float = 0.0  # the cross-entropy of a dense thought's reading


class Loss(Protocol):
    def counts(self, episodes: Sequence[Episode]) -> Terms: ...

    def flops(self, counter: FlopCounter, episodes: Sequence[Episode]) -> float:
        """Return the forward FLOPs for this batch."""

    def __call__(self, model: HybridModel, episodes: Sequence[Episode]) -> Terms: ...


@dataclass(frozen=True)
class TextLoss:
    """In stage 1 and in the text-only baseline, every assistant token counts once, span bodies included."""

    def counts(self, episodes: Sequence[Episode]) -> Terms:
        return Terms(text=sum(episode.kv_positions for episode in episodes))

    def flops(self, counter: FlopCounter, episodes: Sequence[Episode]) -> float:
        return counter.forward([episode.length for episode in episodes], int(self.counts(episodes).text))

    def __call__(self, model: HybridModel, episodes: Sequence[Episode]) -> Terms:
        layout = model.lay_out(episodes)
        return Terms(text=_nll(model, model.hidden_of(layout), layout, layout.where(*_WRITTEN), exit_weight=1.0))


class LinkLoss:
    """In stage 2, the link learns to predict the next gold embedding from the frozen backbone's states.

    With `remember`, each episode's states are computed once, and further epochs cost next to nothing.
    """

    def __init__(self, remember: bool = False) -> None:
        self._states: dict[object, Tensor] | None = {} if remember else None

    def counts(self, episodes: Sequence[Episode]) -> Terms:
        return _span_counts(episodes)

    def flops(self, counter: FlopCounter, episodes: Sequence[Episode]) -> float:
        return counter.forward(round_lengths([each for each in episodes if _key(each) not in (self._states or ())]))

    def __call__(self, model: HybridModel, episodes: Sequence[Episode]) -> Terms:
        states = {} if self._states is None else self._states
        if new := [episode for episode in episodes if _key(episode) not in states]:
            front, _ = model.lay_out(new).through_spans()
            with torch.no_grad():
                before = model.hidden_of(front)[front.where(Slot.THOUGHT, Slot.EXIT) - 1]
            sizes = [int(_span_counts([episode]).link) for episode in new]
            states |= zip(map(_key, new), before.split(sizes), strict=True)
        layout = model.lay_out(episodes)
        with torch.no_grad():
            targets = model.embed(layout.ids[layout.where(Slot.THOUGHT, Slot.EXIT)])
        latents = model.paper_link(torch.cat([states[_key(episode)] for episode in episodes]))
        return _link_terms(layout, latents, targets)


@dataclass(frozen=True)
class JointLoss:
    """The backbone and the paper's link train together: in stage 3, and in stage 2 of dense thoughts.

    Each of the `rounds` feeds the link's outputs into the next pass, with the gradient through all. Without a round
    the backbone reads the gold chunks. At a dense thought's step the LM head learns the chunk's first token, which
    keeps it from choosing the exit there, and the latent decoder learns the whole chunk.
    """

    tokens_per_thought: int
    rounds: int

    def counts(self, episodes: Sequence[Episode]) -> Terms:
        spans, dense = _span_counts(episodes), self.tokens_per_thought > 1
        text = sum(episode.kv_positions if dense else episode.text_tokens for episode in episodes)
        chunks = (chunk for episode in episodes for span in episode.of_type(Thought) for chunk in span.chunk_ids)
        decoder = dense * sum(min(len(chunk) + 1, self.tokens_per_thought) for chunk in chunks)
        return spans._replace(text=text + (EXIT_WEIGHT - 1) * spans.exit, decoder=decoder)

    def flops(self, counter: FlopCounter, episodes: Sequence[Episode]) -> float:
        counts, lengths = self.counts(episodes), [episode.length for episode in episodes]
        return counter.forward(round_lengths(episodes) * self.rounds + lengths, int(counts.text + counts.decoder))

    def __call__(self, model: HybridModel, episodes: Sequence[Episode]) -> Terms:
        layout, dense = model.lay_out(episodes), self.tokens_per_thought > 1
        gold = model.with_chunks(layout)
        # `</latent>` keeps its own embedding, as it does in generation. The paper's code replaces that too.
        hidden = model.hidden_of(layout, think_in_rounds(model, layout, gold, self.rounds))
        spans = layout.where(Slot.THOUGHT, Slot.EXIT)
        latents = model.paper_link(hidden[spans - 1])
        labelled = layout.where(*_WRITTEN) if dense else layout.where(Slot.CHOSEN, Slot.EXIT)
        return _link_terms(layout, latents, gold[spans].detach())._replace(
            text=_nll(model, hidden, layout, labelled),
            decoder=decoder_loss(model, latents[layout.in_spans(Slot.THOUGHT)], layout.chunks) if dense else 0.0,
        )


@dataclass(frozen=True)
class PauseLoss:
    """In stages 2 and 3 of the control, a span takes as many steps, but their input is always the same vector.

    The LM head learns how long to pause, and nothing of what the span said.
    """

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
        return Terms(_nll(model, model.hidden_of(layout, inputs), layout, layout.where(*_WRITTEN)))


def _nll(
    model: HybridModel, hidden: Tensor, layout: Layout, positions: Tensor, exit_weight: float = EXIT_WEIGHT
) -> Tensor:
    """Return the summed cross-entropy of the tokens at `positions`, in which `</latent>` has `exit_weight`."""
    weights = torch.where(layout.slots[positions] == Slot.EXIT, exit_weight, 1.0)
    return -model.head(hidden[positions - 1], layout.ids[positions], layout.logit_mask[positions], weights=weights)


def _span_counts(episodes: Sequence[Episode]) -> Terms:
    thoughts = [thought for episode in episodes for thought in episode.of_type(Thought)]
    return Terms(link=sum(thought.steps + 1 for thought in thoughts), exit=len(thoughts))


def _link_terms(layout: Layout, latents: Tensor, targets: Tensor) -> Terms:
    """`latents` and `targets` have a row for each latent step and each exit."""
    errors = link_error(latents, targets)
    return Terms(link=errors.sum(), exit=errors[layout.in_spans(Slot.EXIT)].sum())


def _key(episode: Episode) -> object:
    """Identify an example, which is a new object each time that it is read from the cache."""
    return getattr(episode, "key", id(episode))
