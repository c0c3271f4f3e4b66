"""Self-distillation, after CODI (Shen et al., 2025): the model's text reasoning teaches its latent reasoning."""

import dataclasses
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from hybridlink.episode import Episode, Text, Thought
from hybridlink.model.hybrid import HybridModel
from hybridlink.model.layout import Layout, Slot
from hybridlink.training.sft.losses import DenseLoss, SelfConditionedLoss, Terms, TextLoss
from hybridlink.training.throughput import FlopCounter


@dataclass(frozen=True)
class SelfDistillationLoss:
    """Stage 3 with a pass over the spans as gold tokens, which is trained too and is the teacher.

    Wherever a token that follows a span is predicted, the student's state at every layer is drawn to the teacher's.
    """

    student: SelfConditionedLoss | DenseLoss
    weight: float

    def counts(self, episodes: Sequence[Episode]) -> Terms:
        teacher = TextLoss().counts(_spelt_out(episodes)).text
        return self.student.counts(episodes)._replace(teacher=teacher, distillation=sum(map(_after_a_span, episodes)))

    def flops(self, counter: FlopCounter, episodes: Sequence[Episode]) -> float:
        return self.student.flops(counter, episodes) + TextLoss().flops(counter, _spelt_out(episodes))

    def __call__(self, model: HybridModel, episodes: Sequence[Episode]) -> Terms:
        layout, spelt = model.lay_out(episodes), model.lay_out(_spelt_out(episodes))
        gold = self.student.inputs(model, layout)
        width = gold.size(1)
        with _every_layer(model):
            student = self.student.states(model, layout, gold)
            teacher = model.hidden(model.embed(spelt.ids), spelt.lengths)
        own, target = (
            states[_predicting(one)].unflatten(1, (-1, width)).float()
            for states, one in ((student, layout), (teacher.detach(), spelt))
        )
        distance = F.smooth_l1_loss(own, target, reduction="none").mean(-1)
        spread = (target - target.mean(-1, keepdim=True)).square().mean(-1).sqrt()
        return self.student.terms(model, layout, gold, student[:, -width:])._replace(
            teacher=TextLoss().terms(model, spelt, teacher[:, -width:]).text,
            distillation=self.weight * (distance / spread).mean(-1).sum(),
        )


def _spelt_out(episodes: Sequence[Episode]) -> list[Episode]:
    return [
        Episode([dataclasses.replace(part, chunks=[]) if isinstance(part, Thought) else part for part in one.segments])
        for one in episodes
    ]


def _after_a_span(episode: Episode) -> int:
    spans = (index for index, part in enumerate(episode.segments) if isinstance(part, Thought))
    return sum(
        len(part.ids) for part in episode.segments[next(spans, len(episode.segments)) :] if isinstance(part, Text)
    )


def _predicting(layout: Layout) -> Tensor:
    """The positions whose states predict the tokens that `_after_a_span` counts."""
    episodes = np.split(layout.host_slots, np.cumsum(layout.lengths)[:-1])
    wanted = [(slots == Slot.CHOSEN) & np.logical_or.accumulate(slots == Slot.EXIT) for slots in episodes]
    return layout.upload(np.flatnonzero(np.concatenate(wanted)) - 1)


@contextmanager
def _every_layer(model: HybridModel) -> Iterator[None]:
    """Inside, a hidden state is those of all layers end to end, the final one last."""

    def ask(_: Any, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
        return args, kwargs | {"output_hidden_states": True}

    def join(_: Any, __: Any, output: Any) -> None:
        output.last_hidden_state = torch.cat([*output.hidden_states[1:-1], output.last_hidden_state], -1)

    decoder = model.backbone.base_model
    with decoder.register_forward_pre_hook(ask, with_kwargs=True), decoder.register_forward_hook(join):
        yield
