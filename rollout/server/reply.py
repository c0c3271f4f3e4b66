"""A turn is sorted into `content` and `reasoning_content` while it is generated."""

import itertools
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from tokenizers.decoders import DecodeStream

from hybridlink.episode import Episode, Observation, Text, Thought
from hybridlink.markup import END_THINK, THINK
from hybridlink.model.reading import ThoughtReader
from rollout.engine.sequence import Mode, Sequence
from rollout.server.protocol import Message

CONTENT, REASONING, LOGPROBS = "content", "reasoning_content", "logprobs"
Delta = dict[str, Any]  # CONTENT and REASONING have text, and LOGPROBS has an entry for each token of the content.
UNREADABLE = "[unreadable]"  # It stands for a run of latent steps whose readings cannot be trusted.
_ANSWER_TAGS = ("<answer>", "</answer>")
_FINISH_REASONS = {"eos": "stop", "stop": "stop", "tool_calls": "tool_calls"}


@dataclass(frozen=True)
class Done:
    """This event ends a choice."""

    message: Message
    turn: Episode  # It holds what this request generated, with the results of the server's tools.
    prompt_tokens: int
    cached_tokens: int  # The KV cache still held this many of the prompt tokens.
    reasoning_tokens: int  # This many of the turn's text tokens and latent steps were in think blocks.

    @property
    def end_reason(self) -> str:
        return self.turn.end or "tool_calls"

    @property
    def finish_reason(self) -> str:
        return _FINISH_REASONS.get(self.end_reason, "length")


class Reply:
    """Think blocks, decoded thoughts, and the calls and results of the server's `tools` are reasoning.

    The client's calls and results are neither. All else is content, up to a stop string.
    """

    def __init__(
        self,
        sequence: Sequence,
        reader: ThoughtReader,
        tools: Collection[str],
        client_calls: bool = False,
        answer_tags: bool = True,
        is_json: bool = False,
        token_bytes: Callable[[list[int]], bytes] | None = None,
    ) -> None:
        """With `token_bytes`, the content comes with its log-probs. If it `is_json`, it is the JSON alone."""
        self._sequence, self._renderer, self._reader = sequence, sequence.renderer, reader
        self._tools, self._token_bytes = tools, token_bytes
        self._stops, self._openers = sequence.request.stop, sequence.call_openers
        self._watch([*self._stops, *self._openers, *(() if answer_tags and not is_json else _ANSWER_TAGS)])
        self._awaits_json = is_json
        self._holds_calls = client_calls or sequence.format.name == "chat"  # Only its end tells whose call it is.
        self._segment, self._token = len(sequence.segments), 0  # The turn has been read up to here.
        self._stream = DecodeStream()
        self._thinking, self._calling, self._stopped = sequence.in_think, False, False
        self._has_thought = False
        self._held = ""  # This text may be the start of a mark.
        self._header = ""  # This text is an unfinished header of a reasoning channel.
        self._entries: list[tuple[int, dict[str, Any]]] = []  # Each held token has its offset and its log-probs.
        self._sampled = 0
        self._new: Delta = {CONTENT: "", REASONING: "", LOGPROBS: []}
        self.content = self.reasoning = ""
        self.spoken_tokens = 0  # These are the tokens outside think blocks.

    def advance(self) -> Delta:
        """Return what each field has gained since the last call."""
        sequence = self._sequence
        for segment in sequence.segments[self._segment :]:
            if isinstance(segment, Text):
                self._read(segment)
            elif isinstance(segment, Thought):
                self._new[REASONING] += self._read_thought(segment)
            elif isinstance(segment, Observation):
                self._new[REASONING] += self._take(len(self._held))[0] + segment.text * self.shows(segment)
                self._thinking, self._calling, self._entries = segment.opens_think, False, []
                self._stream = DecodeStream()  # A call may end in half a character.
            self._segment, self._token = self._segment + 1, 0
        self._read(sequence.open_text)
        if sequence.mode is Mode.DONE:
            self._end()
        new, self._new = self._new, {CONTENT: "", REASONING: "", LOGPROBS: []}
        self.content, self.reasoning = self.content + new[CONTENT], self.reasoning + new[REASONING]
        return {field: gain for field, gain in new.items() if gain}

    def shows(self, result: Observation) -> bool:
        """Check that the server made this result, and not the client."""
        return result.tool in self._tools or result.status != "ok"

    def _watch(self, marks: list[str]) -> None:
        self._marks, self._mark = marks, re.compile("|".join(map(re.escape, marks)) or "(?!)")

    def _decode(self, token: int) -> str:
        return self._stream.step(self._renderer.tokenizer.backend_tokenizer, token) or ""

    def _read_thought(self, thought: Thought) -> str:
        if thought.merged:
            return "".join(map(self._decode, thought.ids))
        runs = itertools.groupby(self._reader.read_thought(thought), lambda reading: reading.unreadable)
        return "".join(
            UNREADABLE if unreadable else self._renderer.decode([token for reading in run for token in reading.ids])
            for unreadable, run in runs
        )

    def _read(self, text: Text) -> None:
        renderer = self._renderer
        for token, logprob in zip(text.ids[self._token :], text.logprobs[self._token :], strict=True):
            self.spoken_tokens += not self._thinking and token not in renderer.anchors
            if token in (renderer.think, renderer.end_think):
                self._switch(token == renderer.think, self._decode(token).removesuffix(THINK).removesuffix(END_THINK))
            elif token != renderer.latent and token not in renderer.stop_ids:
                self._add(token, logprob)
            self._sampled += 1
        self._token = len(text.ids)

    def _switch(self, thinking: bool, rest: str) -> None:
        """Enter or leave a think block. `rest` is half a character that was written before the mark."""
        if self._thinking:
            self._new[REASONING] += rest
        else:
            self._held += rest
        self._sort(final=True)
        self._thinking, self._has_thought = thinking, True

    def _add(self, token: int, logprob: float) -> None:
        text = self._decode(token)
        if channel := self._renderer.channel:
            self._header += text
            if channel.is_unfinished(self._header):
                return
            written, self._header = self._header, ""
            text = channel.as_think_tags(written)
            for thinking, mark in ((True, channel.opening), (False, channel.closing)):
                if written.endswith(mark):
                    return self._switch(thinking, written.removesuffix(mark))
            if written and not text:
                return
        if self._thinking:
            self._new[REASONING] += text
            return
        if self._token_bytes:
            others = self._sequence.top_logprobs[self._sampled] if self._sequence.request.top_logprobs else {}
            entry = self._entry(token, logprob) | {"top_logprobs": [self._entry(*other) for other in others.items()]}
            self._entries.append((len(self._held), entry))
        self._held += text
        if self._has_thought and not (self.content or self._new[CONTENT] or self._calling):
            self._take(len(self._held) - len(self._held.lstrip("\n")))  # These line breaks only end the think block.
        self._sort()

    def _entry(self, token: int, logprob: float) -> dict[str, Any]:
        assert self._token_bytes is not None
        data = self._token_bytes([token])
        return {"token": data.decode(errors="replace"), "logprob": logprob, "bytes": [*data]}

    def _sort(self, final: bool = False) -> None:
        """Pass on as much of the held text as cannot turn out to be a mark."""
        while self._held and not (self._calling or self._stopped):
            held, found = self._held, self._mark.search(self._held)
            starts = () if final else range(found.start() + 1 if found else len(held))
            undecided = next((start for start in starts if self._begins_a_mark(held[start:])), None)
            if undecided is not None or not found:
                return self._say(len(held) if undecided is None else undecided)
            self._say(found.start())
            if found[0] not in self._marks:  # The text before it began the JSON.
                continue
            if found[0] in self._stops:
                self._stopped = True
            elif found[0] in self._openers:
                self._calling = True
            else:
                self._take(len(found[0]))
        if self._calling and not self._holds_calls:
            self._new[REASONING] += self._take(len(self._held))[0]

    def _begins_a_mark(self, text: str) -> bool:
        return any(mark.startswith(text) and mark != text for mark in self._marks)

    def _end(self) -> None:
        self._sort(final=True)
        if self._calling and self._sequence.end == "eos":  # It only began as a call does.
            self._say(len(self._held))
        elif self._calling and self._sequence.end:
            self._new[REASONING] += self._take(len(self._held))[0]

    def _say(self, length: int) -> None:
        text, entries = self._take(length)
        self._new[CONTENT] += text
        self._new[LOGPROBS] += entries
        if self._awaits_json and text.strip():  # The JSON has begun, and its strings may quote a call.
            self._awaits_json = False
            self._sequence.forbid_calls()
            self._watch([*self._stops])

    def _take(self, length: int) -> tuple[str, list[dict[str, Any]]]:
        text, self._held = self._held[:length], self._held[length:]
        entries = [entry for start, entry in self._entries if start < length]
        self._entries = [(start - length, entry) for start, entry in self._entries if start >= length]
        return text, entries
