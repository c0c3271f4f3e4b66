"""A recording holds a turn's inputs so far in three forms: as segments, as KV positions and as tokens."""

import itertools
from array import array
from collections import Counter
from dataclasses import replace

import torch
from torch import Tensor

from hybridlink.episode import Episode, ExitReason, Segment, Text, Thought
from hybridlink.model.layout import lay_out
from hybridlink.model.renderer import Renderer


class Recording:
    """`Sequence` extends this class with the rules that decide what is recorded next."""

    def __init__(self, segments: list[Segment], renderer: Renderer, inherited: int) -> None:
        """The `segments` follow `inherited` positions, of which only the keys and values are known."""
        self.segments, self.renderer = segments, renderer  # Only complete segments are in the list.
        # `ids` has one entry for each KV position. -1 stands for the vector that `latents` holds at that position, or
        # for an inherited position. `tokens` is the same text with merged thoughts spelled out.
        layout = lay_out([Episode(segments)], renderer.end_latent)
        self.ids: list[int] = [-1] * inherited + layout.ids.tolist()
        positions = ((layout.ids < 0).nonzero().flatten() + inherited).tolist()
        self.latents: dict[int, Tensor] = (
            {} if layout.latents is None else dict(zip(positions, layout.latents, strict=True))
        )
        self.tokens = array("i")
        for segment in segments:
            self.tokens.extend(segment.ids)
            if isinstance(segment, Thought) and segment.closed:
                self.tokens.append(renderer.end_latent)

        self._turn = len(segments)
        self.open_text = Text([], "")  # These tokens follow the last complete segment, and are not yet decoded.
        self._thought = Thought()  # This is the open span, but for its vectors.
        self._vectors: list[Tensor] = []
        self._drafted = 0  # The open text or span has this many accepted drafts.

    @property
    def open_ids(self) -> list[int]:
        return self.open_text.ids

    @property
    def last_step(self) -> list[int]:
        """These are the tokens that the last input stands for, if the model chose it."""
        return self._thought.ids[-self._thought.chunks[-1] :] if self._thought.chunks else self.ids[-1:]

    def token_counts(self) -> Counter[int]:
        """Count how often each token occurs in this turn's text."""
        texts = [*(part for part in self.segments[self._turn :] if isinstance(part, Text)), self.open_text]
        return Counter(itertools.chain.from_iterable(text.ids for text in texts))

    def record_choice(self, logprob: float) -> None:
        """Record the log-prob of a sampled choice in a span, before the step or the exit that follows it."""
        self._thought.logprobs.append(logprob)

    def _take(self, token: int) -> None:
        self.ids.append(token)
        self.tokens.append(token)

    def _replace_span(self, vectors: Tensor) -> None:
        """Put `vectors` [steps, hidden] in the open span's place. Its tokens go, or the link could copy them later."""
        start = len(self.ids) - len(self._vectors)
        del self.tokens[len(self.tokens) - len(self._thought.ids) :]
        self._vectors, self._thought, self._drafted = [*vectors], Thought(), 0
        self.ids[start:] = [-1] * len(vectors)
        self.latents = {position: latent for position, latent in self.latents.items() if position < start}
        self.latents |= enumerate(self._vectors, start)

    def _decoded_text(self) -> list[Text]:
        text = self.open_text
        if not text.ids:
            return []
        decoded = self.renderer.decode(text.ids)
        return [Text([*text.ids], decoded, [*text.logprobs], [*text.logit_mask], drafted=self._drafted)]

    def _close_text(self) -> None:
        self.segments += self._decoded_text()
        self.open_text, self._drafted = Text([], ""), 0

    def _close_thought(self, reason: ExitReason) -> None:
        latents = torch.stack(self._vectors) if self._vectors else None
        self.segments.append(replace(self._thought, latents=latents, exit=reason, drafted=self._drafted))
        self._vectors, self._thought, self._drafted = [], Thought(), 0
