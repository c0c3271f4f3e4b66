"""The two lookahead stages take their targets from the frozen backbone, so they need no labels."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from hybridlink import markup
from hybridlink.episode import Episode, Text
from hybridlink.model.devices import upload
from hybridlink.model.hybrid import HybridModel
from hybridlink.model.layout import Slot
from hybridlink.model.renderer import Renderer
from hybridlink.training.lookahead import Written, cut, link_loss, token_states, with_chunks, written_tokens
from hybridlink.training.sft.losses import Terms
from hybridlink.training.sft.teacher import Lesson, Teacher
from hybridlink.training.sft.token_cache import Example, as_text
from hybridlink.training.throughput import FlopCounter

# The link learns a sharper distribution than the backbone's, since it is used for its likeliest token.
TARGET_TEMPERATURE = 0.6
# Each example is cut at one of these confidences. Zero gives the chunks of verified drafts, and None trains on the
# example as text, which keeps the model able to think that way.
DRAFT_CONFIDENCES = (0.0, 0.0, 0.5, 0.7, 0.8, 0.9)
MERGE_CONFIDENCES = (None, 0.5, 0.7, 0.8, 0.9, 0.95, 0.98)
# Hard labels move the backbone away from the states that cut the chunks, so generation will also cut elsewhere. This
# share of the tokens ends a chunk by chance. A backbone that never met such a chunk takes it for the thought's end.
STRAY_CUTS = 0.1
_CUT_ROUNDS = 3
_NO_LATENT = 1 << markup.ANCHORS.index(markup.LATENT)


@dataclass(frozen=True)
class DraftLoss:
    """In the link's own stage, the link learns to continue the text from the frozen backbone's stored states."""

    teacher: Teacher
    link_parameters: int

    def counts(self, episodes: Sequence[Episode]) -> Terms:
        return Terms(link=sum(map(written_tokens, episodes)))

    def flops(self, counter: FlopCounter, episodes: Sequence[Episode]) -> float:
        return 2 * self.link_parameters * float(self.counts(episodes).link)

    def __call__(self, model: HybridModel, episodes: Sequence[Any]) -> Terms:
        views = [self.teacher.view(example) for example in episodes]
        written, lesson = Written.of(model, views), self.teacher.lesson(episodes, model.device)
        confidence = _for_each_token(model, views, [_drawn(DRAFT_CONFIDENCES, example) for example in episodes])
        offsets = cut(model, written, lesson.states, torch.zeros_like(written.ids), confidence)
        return Terms(link=link_loss(model, written, lesson.states, offsets, lesson.top_ids, _sharpened(lesson)))


@dataclass(frozen=True)
class MergeLoss:
    """In the last stage, the backbone learns to say after a merged chunk what it said after the chunk's tokens.

    The `text` term is the KL divergence from the frozen backbone, and the cross-entropy at anchors that it never saw.
    With `hard_labels` it is the cross-entropy everywhere, and the frozen backbone's states only cut the chunks.
    """

    teacher: Teacher
    hard_labels: bool = False

    def counts(self, episodes: Sequence[Episode]) -> Terms:
        tokens = sum(map(written_tokens, episodes))
        return Terms(text=tokens, link=tokens)

    def flops(self, counter: FlopCounter, episodes: Sequence[Episode]) -> float:
        """The chunks are not known beforehand, so this counts the examples as text."""
        return counter.forward([episode.length for episode in episodes], int(self.counts(episodes).text))

    def __call__(self, model: HybridModel, episodes: Sequence[Any]) -> Terms:
        drawn = [_drawn(MERGE_CONFIDENCES, example) for example in episodes]
        students = [each if dial else _text_mode(each) for each, dial in zip(episodes, drawn, strict=True)]
        written = Written.of(model, students)
        lesson = self._aligned(self.teacher.lesson(episodes, model.device), written)
        lesson = lesson if self.hard_labels else self._with_an_answer(lesson, written, model.renderer)
        confidence = _for_each_token(model, students, [dial or 0 for dial in drawn]) * written.in_thought
        if self.hard_labels:
            stray = _stray_cuts(model, students, [example.draw for example in episodes])
            confidence = confidence.masked_fill(stray & written.in_thought, 1)  # The link never reaches 1.
        offsets = torch.zeros_like(written.ids)
        for _ in range(_CUT_ROUNDS):
            offsets = cut(model, written, lesson.states, offsets, confidence)

        layout = model.lay_out(with_chunks(students, written, offsets))
        states = token_states(layout, model.replay_states(layout), written, offsets)
        chosen = ~written.in_thought | (offsets == 0)  # The LM head chooses these tokens, and the link the others.
        masks = layout.logit_mask[layout.where(Slot.CHOSEN, Slot.THOUGHT, Slot.EXIT)]
        targets = lesson.top_logprobs[chosen]

        def distance(logprobs: Tensor, rows: slice) -> Tensor:
            return divergence(targets[rows], logprobs).sum()

        return Terms(
            text=model.head(states[chosen], lesson.top_ids[chosen], masks, loss=distance),
            link=link_loss(model, written, states, offsets, lesson.top_ids, _sharpened(lesson)),
        )

    def _aligned(self, lesson: Lesson, written: Written) -> Lesson:
        """Add a row for each anchor that the teacher did not see. It is certain, and has the next token's state."""
        unseen = torch.isin(written.ids, upload(self.teacher.unseen, written.ids.device, torch.long))
        rows = ((~unseen).cumsum(0) - (~unseen).long()).clamp(max=len(lesson.states) - 1)
        certain = torch.full_like(lesson.top_logprobs[0], -torch.inf).index_fill(0, rows.new_zeros(1), 0)
        labelled = unseen[:, None] | self.hard_labels
        return Lesson(
            lesson.states[rows],
            torch.where(labelled, written.ids[:, None], lesson.top_ids[rows]),
            torch.where(labelled, certain, lesson.top_logprobs[rows]),
        )

    def _with_an_answer(self, lesson: Lesson, written: Written, renderer: Renderer) -> Lesson:
        """Where the teacher would stop inside a thought, the student ends the thought, and then it must answer.

        Otherwise the student learns to end its reply inside the thought, and its user gets nothing.
        """
        ids, logprobs, device = lesson.top_ids, lesson.top_logprobs, written.ids.device
        ends = torch.isin(ids, upload([*renderer.stop_ids, renderer.end_think], device, torch.long))
        thinking = written.in_thought
        if renderer.end_think in self.teacher.unseen:  # The teacher does not know that the think block is open.
            opened, closed = written.ids == renderer.think, written.ids == renderer.end_think
            thinking = (opened.cumsum(0) > closed.cumsum(0)) & ~opened
            stops = ends & closed.roll(1)[:, None]
            kept = 1 - (logprobs.exp() * stops).sum(1, keepdim=True)
            logprobs = logprobs.masked_fill(stops, -torch.inf) - kept.clamp(min=1e-4).log()
        ends &= thinking[:, None]
        first = ends & (ends.cumsum(1) == 1)  # This entry takes the probability of all the ways to end.
        total = logprobs.masked_fill(~ends, -torch.inf).logsumexp(1, keepdim=True)
        exits = torch.where(written.in_thought, renderer.end_latent, renderer.end_think)[:, None]
        logprobs = torch.where(first, total, logprobs.masked_fill(ends, -torch.inf))
        return Lesson(lesson.states, torch.where(first, exits, ids), logprobs)


def divergence(teacher: Tensor, student: Tensor) -> Tensor:
    """Return the KL divergence [rows] between log-probs [rows, n] of the same tokens, with all others as one class."""
    listed = teacher > -torch.inf
    terms = teacher.exp() * (teacher - student).masked_fill(~listed, 0)
    teacher_rest, student_rest = (1 - (side.exp() * listed).sum(1) for side in (teacher, student))
    teacher_rest, student_rest = teacher_rest.clamp(min=0), student_rest.clamp(min=1e-6)
    return terms.sum(1) + torch.xlogy(teacher_rest, teacher_rest) - teacher_rest * student_rest.log()


def _text_mode(episode: Episode) -> Episode:
    """Return the episode as a text-only request would generate it: `<latent>` is masked, so it loses no probability."""
    parts = as_text(episode).segments
    return Episode(
        [replace(part, logit_mask=[_NO_LATENT] * len(part.ids)) if isinstance(part, Text) else part for part in parts]
    )


def _drawn(choices: Sequence[Any], example: Example) -> Any:
    return choices[int(example.draw * len(choices))]


def _for_each_token(model: HybridModel, episodes: Sequence[Episode], values: Sequence[float]) -> Tensor:
    pairs = zip(episodes, values, strict=True)
    each = (value for episode, value in pairs for _ in range(written_tokens(episode)))
    return upload(each, model.device, torch.float32)


def _stray_cuts(model: HybridModel, episodes: Sequence[Episode], seeds: Sequence[float]) -> Tensor:
    """Tell for each written token whether it ends its chunk by chance. The seeds make a resumed run cut alike."""
    pairs = zip(episodes, map(random.Random, seeds), strict=True)
    each = (rng.random() < STRAY_CUTS for episode, rng in pairs for _ in range(written_tokens(episode)))
    return upload(each, model.device, torch.bool)


def _sharpened(lesson: Lesson) -> Tensor:
    return (lesson.top_logprobs / TARGET_TEMPERATURE).softmax(-1)
