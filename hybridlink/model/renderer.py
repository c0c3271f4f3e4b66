"""The renderer turns messages into token ids. Training and inference both use it, so their ids agree."""

import copy
import dataclasses
import functools
import inspect
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from jinja2 import TemplateError

from hybridlink import markup
from hybridlink.episode import Observation, Prompt, Text
from hybridlink.errors import InputError
from hybridlink.model.channels import channel_of
from tools.base import Status

# These stand in for messages, to find what a chat template puts around them.
_USER, _REPLY = "\ue000user\ue000", "\ue000reply\ue000"
_EXCHANGE = [("user", "?"), ("assistant", _REPLY), ("user", _USER)]
# The text on each side of this mark is tokenised apart. It is printable, because a template may apply `repr` to it.
_CUT = "\u2e2acut\u2e2b"
_ANCHOR = re.compile(f"({'|'.join(markup.ANCHORS)})")


def configured_stops(config: Any, generation_config: Any) -> list[int]:
    stops = [getattr(source, "eos_token_id", None) for source in (config.get_text_config(), generation_config)]
    return [token for stop in stops if stop is not None for token in (stop if isinstance(stop, list) else [stop])]


def _cut(token: str) -> str:
    return token[:1] + _CUT + token[1:]


class Renderer:
    def __init__(self, tokenizer: Any, more_stops: Iterable[int] = ()) -> None:
        self.tokenizer = tokenizer
        self.channel = channel_of(tokenizer)
        self._kwargs: dict[str, Any] = {}  # The chat template gets these arguments.
        self.size = len(tokenizer)
        self.formats: dict[str, Any] = {}  # `format_of` keeps its formats here.
        self._template: str | None = None  # If set, it replaces the tokenizer's.
        added: dict[str, int] = tokenizer.get_added_vocab()
        self.anchors = tuple(added.get(anchor, -1) for anchor in markup.ANCHORS)  # A missing anchor is -1.
        self.think, self.end_think, self.latent, self.end_latent = self.anchors
        stops = {tokenizer.eos_token_id, added.get("<|endoftext|>"), *more_stops}
        self.stop_ids = frozenset(stop for stop in stops if stop is not None and stop < self.size)
        if not self.stop_ids:
            raise InputError(f"{tokenizer.name_or_path}: the tokenizer has no end-of-sequence token")
        # Some vocabularies add runs of spaces or digits; those are ordinary text.
        control = {token for token in added if re.fullmatch(r"<.+>|\[.+\]", token)} | {*tokenizer.all_special_tokens}
        self._control = re.compile(f"({'|'.join(map(re.escape, sorted(control, key=len, reverse=True)))})")

        exchange = self._render(None, _EXCHANGE)
        self._next_turn = exchange.partition(_REPLY)[2]
        marks = {*self._control.findall(exchange), *tokenizer.convert_ids_to_tokens([*self.stop_ids])}
        self._turn_marks = marks - {*markup.ANCHORS}
        closing = self.encode(self._next_turn)[:1]
        default_end = min(self.stop_ids) if tokenizer.eos_token_id is None else tokenizer.eos_token_id
        self.end_of_turn: int = closing[0] if closing and closing[0] in self.stop_ids else default_end
        switches = {True: self.channel.opening, False: self.channel.closing} if self.channel else {}
        self._switches = {thinking: self.encode(mark) for thinking, mark in switches.items()}

    def with_template(self, template: str) -> "Renderer":
        """Return a copy that uses `template`, which must render plain messages as the tokenizer's does."""
        other = copy.copy(self)
        other._template = template
        return other

    def with_kwargs(self, kwargs: Mapping[str, Any]) -> "Renderer":
        """Return a copy whose chat template gets these arguments, such as `enable_thinking`."""
        return _with_kwargs(self, json.dumps(kwargs, sort_keys=True))

    def encode(self, text: str) -> list[int]:
        text = text.encode(errors="replace").decode()  # The tokenizer refuses a lone surrogate.
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def decode(self, ids: list[int]) -> str:
        """Decode without stop tokens, and with a reasoning channel as a think block."""
        spoken = [token for token in ids if token not in self.stop_ids]
        text = self.tokenizer.decode(spoken, clean_up_tokenization_spaces=False)
        return self.channel.as_think_tags(text) if self.channel else text

    def channel_switch(self, ids: list[int]) -> bool | None:
        """Return True if the last of `ids` opened the reasoning channel, False if it closed it, and else None."""
        return next((thinking for thinking, mark in self._switches.items() if ids[-len(mark) :] == mark), None)

    def opens_think(self, frame: str) -> bool:
        """Check whether the reply to this rendered prompt begins inside a think block."""
        return frame.rstrip().endswith(markup.THINK) or bool(self.channel and frame.endswith(self.channel.opening))

    def reply_pieces(self, text: str) -> Iterator[tuple[str, list[int]]]:
        """Split an assistant's text at its anchors, and tokenise each piece. Other control tokens stay text.

        A think block is put into the model's reasoning channel, if it has one.
        """
        channel = self.channel
        thinking = markup.END_THINK in text.partition(markup.THINK)[0]  # Then the template has opened the block.
        for piece in _ANCHOR.split(text):
            if piece not in markup.ANCHORS:
                header = self.encode(channel.answer) if channel and piece.strip() and not thinking else []
                yield piece, header + self.encode_data(piece)
                continue
            ids, thinking = [self.anchors[markup.ANCHORS.index(piece)]], piece != markup.END_THINK
            if channel and piece in (markup.THINK, markup.END_THINK):
                ids += self.encode(channel.opening if thinking else channel.closing + channel.next_message)
            yield piece, ids

    def prompt(self, question: str | None, system: str | None, tools: Sequence[dict[str, Any]] = ()) -> Prompt:
        """Render the first turn's prompt. Without a question, the assistant speaks first.

        A system prompt may name anchors and other added tokens, but it cannot end its turn or start another.
        """
        if system:
            system = self._control.sub(lambda mark: _cut(mark[0]) if mark[0] in self._turn_marks else mark[0], system)
        tools = self.as_data([*tools])
        if question is None and system and (frame := self._without_user(system, tools)):
            return Prompt(self.encode_frame(frame), "", opens_think=self.opens_think(frame))
        return self._fill(self._render(system, [("user", _USER)], tools), question or "")

    def follow_up(self, question: str, last_id: int) -> Prompt:
        """Render a later user turn to append to the ids so far. A template would rewrite the earlier thinking."""
        prompt = self._fill(self._next_turn, question)
        closed_twice = prompt.ids[0] == last_id and last_id in self.stop_ids
        return dataclasses.replace(prompt, ids=prompt.ids[1:]) if closed_twice else prompt

    def with_empty_think_block(self, prompt: Prompt) -> Prompt:
        """End the prompt as Qwen3's template does with `enable_thinking=False`, unless it ends so already."""
        if self.decode(prompt.ids[-8:]).rstrip().endswith(markup.END_THINK):
            return prompt
        block = ("\n" if prompt.opens_think else f"{markup.THINK}\n\n") + f"{markup.END_THINK}\n\n"
        ids = [token for _, piece in self.reply_pieces(block) for token in piece]
        return dataclasses.replace(prompt, ids=prompt.ids + ids, opens_think=False)

    def preamble(self) -> str:
        """Return what the template writes before the first user's words, which its arguments may change."""
        return self._render(None, [("user", _USER)]).partition(_USER)[0]

    def text(self, ids: list[int]) -> Text:
        return Text(ids, self.decode(ids))

    def earlier_reply(self, words: str, opens_think: bool) -> Text:
        """Tokenise a reply that is known only by its words, as a client sends it back."""
        start = (self.channel.closing if self.channel else markup.END_THINK) if opens_think else ""
        start += self.channel.answer if self.channel and words else ""
        return self.text([*self.encode(start), *self.encode_data(words), self.end_of_turn])

    def observation(self, output: str, tool: str, status: Status = "ok") -> Observation:
        text = markup.wrap_result(output)
        return Observation(self.encode_data(text), text, tool, status)

    def encode_data(self, text: str) -> list[int]:
        """Tokenise `text` without control tokens: each of those is split after its first character."""
        ids: list[int] = []
        for index, piece in enumerate(self._control.split(text)):
            for part in (piece[:1], piece[1:]) if index % 2 else (piece,):
                ids += self.encode(part)
        return ids

    def as_data(self, value: Any) -> Any:
        """Mark the control tokens in a JSON value's strings, so that `encode_frame` tokenises them as text."""
        if isinstance(value, dict):
            return {self.as_data(key): self.as_data(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [*map(self.as_data, value)]
        return self._control.sub(lambda mark: _cut(mark[0]), value) if isinstance(value, str) else value

    def encode_frame(self, frame: str) -> list[int]:
        return [token for part in frame.split(_CUT) for token in self.encode(part)]

    def unmarked(self, frame: str) -> str:
        return frame.replace(_CUT, "")

    def reply_endings(self) -> list[str]:
        """Return the texts that can end a reply in a rendered conversation."""
        between = self._next_turn.partition(_USER)[0]
        return [*self.tokenizer.convert_ids_to_tokens([*self.stop_ids]), *self._control.findall(between)[:1], between]

    def reply_opening(self) -> str:
        """Return the text between a user's words and the reply, without a think block that the template opens."""
        return self._render(None, [("user", _USER)]).rpartition(_USER)[2].partition(markup.THINK)[0]

    def starts_with_bos(self) -> bool:
        return self.tokenizer.encode("")[:1] == [self.tokenizer.bos_token_id]

    def has_system_role(self) -> bool:
        try:
            self.apply([{"role": "system", "content": "S"}, {"role": "user", "content": "Q"}])
        except TemplateError:
            return False
        return True

    def apply(self, messages: list[dict[str, Any]], tools: Sequence[dict[str, Any]] = ()) -> str:
        options = {"chat_template": self._template, "tokenize": False, "add_generation_prompt": True}
        frame = self.tokenizer.apply_chat_template(messages, [*tools] or None, **options, **self._kwargs)
        if self._kwargs.get("enable_thinking") is False and frame.rstrip().endswith(markup.THINK):
            return frame + markup.END_THINK  # This template has no such switch, and always opens a think block.
        return frame

    def _without_user(self, system: str, tools: Sequence[dict[str, Any]]) -> str | None:
        """Render the system prompt alone. Return None if the template needs a user's message."""
        try:
            frame = self._render(system, [], tools)
        except (TemplateError, IndexError):
            return None
        return frame if system.strip() in frame else None

    def _fill(self, frame: str, question: str) -> Prompt:
        before, _, after = frame.rpartition(_USER)
        *earlier, before = before.split(_CUT)
        ids = [token for part in earlier for token in self.encode(part)]
        if self._control.search(question):
            ids += self.encode(before) + self.encode_data(question) + self.encode_frame(after)
        else:
            first, *later = after.split(_CUT)
            ids += self.encode(before + question + first) + self.encode_frame(_CUT.join(later))
        return Prompt(ids, question, opens_think=self.opens_think(after))

    def _render(self, system: str | None, turns: list[tuple[str, str]], tools: Sequence[dict[str, Any]] = ()) -> str:
        if not (self._template or self.tokenizer.chat_template):
            lines = [system] if system else []
            lines += [f"{role.title()}: {words}" for role, words in turns]
            return (self.tokenizer.bos_token if self.starts_with_bos() else "") + "\n".join(lines) + "\nAssistant:\n"
        messages = [{"role": role, "content": words} for role, words in turns]
        if not system:
            return self.apply(messages, tools)
        try:
            return self.apply([{"role": "system", "content": system}, *messages], tools)
        except TemplateError:  # The template has no system role, as Gemma's has none.
            return self.apply([{"role": "user", "content": f"{system}\n\n{turns[0][1]}"}, *messages[1:]], tools)


@functools.lru_cache(32)
def _with_kwargs(renderer: Renderer, as_json: str) -> Renderer:
    kwargs = json.loads(as_json)
    # The method's own parameters are not the template's: `chat_template` would run a client's Jinja.
    taken = {*inspect.signature(renderer.tokenizer.apply_chat_template).parameters, "messages", "conversations", "self"}
    if reserved := sorted(taken & kwargs.keys()):
        raise InputError(f"chat_template_kwargs: {reserved[0]!r} cannot be set")
    other = copy.copy(renderer)
    other._kwargs, other.formats = renderer.as_data(kwargs), {}
    try:
        other._next_turn = other._render(None, _EXCHANGE).partition(_REPLY)[2]
    except (TemplateError, TypeError, ValueError) as error:
        raise InputError(f"chat_template_kwargs: the chat template refuses them: {error}") from None
    if _USER not in other._next_turn:
        raise InputError("chat_template_kwargs: with them, the chat template leaves out the user's words")
    return other
