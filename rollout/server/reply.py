"""A turn, as it is generated, sorted into what the agent says and how it got there."""

import re
from collections import defaultdict
from collections.abc import Collection

from tokenizers.decoders import DecodeStream

from hybridlink import markup
from hybridlink.episode import Observation, Text, Thought
from hybridlink.model.reading import ThoughtReader
from rollout.engine.sequence import Sequence

CONTENT, REASONING = "content", "reasoning_content"


class Reply:
    """Think blocks, decoded thoughts, tool calls and their results are reasoning. All else is content."""

    def __init__(self, sequence: Sequence, reader: ThoughtReader, tools: Collection[str]) -> None:
        self._sequence, self._renderer, self._reader = sequence, sequence.renderer, reader
        self._openers = [f"<{tag}>" for tag in markup.CALL_TAGS] if tools else []
        self._segment, self._token = len(sequence.segments), 0  # how far the turn has been read
        self._stream = DecodeStream()
        self._thinking, self._calling = sequence.request.prompt.opens_think, False
        self._held = ""  # may be the start of a call's tag
        self._new: dict[str, str] = defaultdict(str)

    def advance(self) -> dict[str, str]:
        """What each field has gained since the last call."""
        for segment in self._sequence.segments[self._segment :]:
            if isinstance(segment, Text):
                self._read(segment.ids)
            elif isinstance(segment, Thought) and segment.latents is not None:
                readings = self._reader.read(segment.latents)
                self._new[REASONING] += self._renderer.decode([token for one in readings for token in one.ids])
            elif isinstance(segment, Observation):
                self._new[REASONING] += self._held + segment.text
                self._thinking, self._calling, self._held = False, False, ""
            self._segment, self._token = self._segment + 1, 0
        self._read(self._sequence.open_ids)
        if self._sequence.end:
            self._release()
        new, self._new = self._new, defaultdict(str)
        return {field: text for field, text in new.items() if text}

    def _read(self, ids: list[int]) -> None:
        renderer = self._renderer
        for token in ids[self._token :]:
            if token in (renderer.think, renderer.end_think):
                self._release()
                self._thinking = token == renderer.think
            elif token != renderer.latent and token not in renderer.stop_ids:
                self._sort(self._stream.step(renderer.tokenizer.backend_tokenizer, token) or "")
        self._token = len(ids)

    def _sort(self, text: str) -> None:
        if self._thinking or self._calling:
            self._new[REASONING] += text
            return
        text, self._held = self._held + text, ""
        for start in (match.start() for match in re.finditer("<", text)):
            if any(text.startswith(opener, start) for opener in self._openers):
                self._new[REASONING] += text[start:]
                text, self._calling = text[:start], True
                break
            if any(opener.startswith(text[start:]) for opener in self._openers):
                text, self._held = text[:start], text[start:]
                break
        self._new[CONTENT] += text

    def _release(self) -> None:
        self._new[CONTENT] += self._held
        self._held = ""
