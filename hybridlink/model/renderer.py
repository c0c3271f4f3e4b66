"""Between words and ids. Training and inference both build their segments here, so their ids agree."""

import copy
import dataclasses
import re
from collections.abc import Iterable, Sequence
from typing import Any

from jinja2 import TemplateError

from hybridlink import markup
from hybridlink.episode import Observation, Prompt, Text
from hybridlink.errors import InputError
from tools.base import Status

# Stand-ins for the messages, to find what a chat template puts around them.
_USER, _REPLY = "\ue000user\ue000", "\ue000reply\ue000"
_CUT = "\ue000cut\ue000"  # where the text is tokenised in two parts


def configured_stops(config: Any, generation_config: Any) -> list[int]:
    stops = [getattr(source, "eos_token_id", None) for source in (config.get_text_config(), generation_config)]
    return [token for stop in stops if stop is not None for token in (stop if isinstance(stop, list) else [stop])]


def _cut(token: str) -> str:
    return token[:1] + _CUT + token[1:]


class Renderer:
    def __init__(self, tokenizer: Any, more_stops: Iterable[int] = ()) -> None:
        self.tokenizer = tokenizer
        self.size = len(tokenizer)
        self.formats: dict[str, Any] = {}  # those that `format_of` has made
        self._template: str | None = None  # in place of the tokenizer's
        added: dict[str, int] = tokenizer.get_added_vocab()
        self.anchors = tuple(added.get(anchor, -1) for anchor in markup.ANCHORS)  # -1 in a model without them
        self.think, self.end_think, self.latent, self.end_latent = self.anchors
        stops = {tokenizer.eos_token_id, added.get("<|endoftext|>"), *more_stops}
        self.stop_ids = frozenset(stop for stop in stops if stop is not None and stop < self.size)
        if not self.stop_ids:
            raise InputError(f"{tokenizer.name_or_path}: the tokenizer has no end-of-sequence token")
        # Some vocabularies add runs of spaces or digits; those are ordinary text.
        control = {token for token in added if re.fullmatch(r"<.+>|\[.+\]", token)} | {*tokenizer.all_special_tokens}
        self._control = re.compile(f"({'|'.join(map(re.escape, sorted(control, key=len, reverse=True)))})")

        exchange = [("user", "?"), ("assistant", _REPLY), ("user", _USER)]
        self._next_turn = self._render(None, exchange).partition(_REPLY)[2]
        marks = {
            *self._control.findall(self._render(None, exchange)),
            *tokenizer.convert_ids_to_tokens([*self.stop_ids]),
        }
        self._turn_marks = marks - {*markup.ANCHORS}
        closing = self.encode(self._next_turn)[:1]
        default_end = min(self.stop_ids) if tokenizer.eos_token_id is None else tokenizer.eos_token_id
        self.end_of_turn: int = closing[0] if closing and closing[0] in self.stop_ids else default_end

    def with_template(self, template: str) -> "Renderer":
        """The template must render plain messages as the tokenizer's does."""
        other = copy.copy(self)
        other._template = template
        return other

    def encode(self, text: str) -> list[int]:
        text = text.encode(errors="replace").decode()  # the tokenizer refuses a lone surrogate
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def decode(self, ids: list[int]) -> str:
        spoken = [token for token in ids if token not in self.stop_ids]
        return self.tokenizer.decode(spoken, clean_up_tokenization_spaces=False)

    def prompt(self, question: str | None, system: str | None, tools: Sequence[dict[str, Any]] = ()) -> Prompt:
        """Without a question, the assistant speaks first.

        A system prompt may name anchors and other added tokens, but it cannot end its turn or start another.
        """
        if system:
            system = self._control.sub(lambda mark: _cut(mark[0]) if mark[0] in self._turn_marks else mark[0], system)
        tools = self.as_data([*tools])
        if question is None and system and (frame := self._without_user(system, tools)):
            return Prompt(self.encode_frame(frame), "", opens_think=frame.rstrip().endswith(markup.THINK))
        return self._fill(self._render(system, [("user", _USER)], tools), question or "")

    def follow_up(self, question: str, last_id: int) -> Prompt:
        """A later user turn. It is appended to the ids so far: a template would rewrite the earlier thinking."""
        prompt = self._fill(self._next_turn, question)
        closed_twice = prompt.ids[0] == last_id and last_id in self.stop_ids
        return dataclasses.replace(prompt, ids=prompt.ids[1:]) if closed_twice else prompt

    def text(self, ids: list[int]) -> Text:
        return Text(ids, self.decode(ids))

    def earlier_reply(self, words: str, opens_think: bool) -> Text:
        """A reply that is known only by its words, as a client sends it back."""
        closing = self.encode(markup.END_THINK) if opens_think else []
        return self.text([*closing, *self.encode_data(words), self.end_of_turn])

    def observation(self, output: str, tool: str, status: Status = "ok") -> Observation:
        text = markup.wrap_result(output)
        return Observation(self.encode_data(text), text, tool, status)

    def encode_data(self, text: str) -> list[int]:
        """Ids that spell `text` and hold no control token: each is cut after its first character."""
        ids: list[int] = []
        for index, piece in enumerate(self._control.split(text)):
            for part in (piece[:1], piece[1:]) if index % 2 else (piece,):
                ids += self.encode(part)
        return ids

    def as_data(self, value: Any) -> Any:
        """A JSON value for `apply`, marked so that `encode_frame` spells the control tokens in its texts."""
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
        """Texts of which the first to appear ends a reply in a rendered conversation."""
        between = self._next_turn.partition(_USER)[0]
        return [*self.tokenizer.convert_ids_to_tokens([*self.stop_ids]), *self._control.findall(between)[:1], between]

    def reply_opening(self) -> str:
        """What stands between a user's words and the reply, short of a think block that the template opens."""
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
        return self.tokenizer.apply_chat_template(
            messages, [*tools] or None, chat_template=self._template, tokenize=False, add_generation_prompt=True
        )

    def _without_user(self, system: str, tools: Sequence[dict[str, Any]]) -> str | None:
        """None for a template that needs a user's message, which then gets an empty one."""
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
        return Prompt(ids, question, opens_think=after.rstrip().endswith(markup.THINK))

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
        except TemplateError:  # a template without a system role, such as Gemma's
            return self.apply([{"role": "user", "content": f"{system}\n\n{turns[0][1]}"}, *messages[1:]], tools)
