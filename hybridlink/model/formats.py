"""An episode has one of two formats. Each shows tools, and writes, reads and answers calls, in its own way."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from jinja2 import TemplateError

from hybridlink import markup
from hybridlink.episode import Observation, Prompt
from hybridlink.errors import InputError
from hybridlink.markup import Call, FormatName
from hybridlink.model.messages import Message, calls_of
from hybridlink.model.renderer import Renderer
from tools.base import Schema, ToolResult


class Format(ABC):
    name: FormatName
    call_tags: tuple[str, ...] = ()  # Closing one of these tags ends a round. Otherwise only an end token does.
    openers: list[str]  # A call begins with one of these texts.
    parallel = False  # A round may have several calls.

    def __init__(self, renderer: Renderer) -> None:
        self.renderer = renderer

    @abstractmethod
    def first_prompt(self, question: str | None, system: str | None, tools: Sequence[Schema]) -> Prompt:
        """Render the first turn's prompt. Without a question, the assistant speaks first."""

    @abstractmethod
    def write(self, calls: Sequence[Call]) -> str:
        """Write the calls of one round as the model would."""

    @abstractmethod
    def call_ids(self, calls: Sequence[Call], after_words: bool) -> list[int]:
        """Tokenise the calls of one round, including the token that ends the round."""

    @abstractmethod
    def read(self, text: str, ending: str, tools: Sequence[Schema]) -> list[Call]:
        """Parse the calls of a round. `ending` is the closing tag or the end token that ended it."""

    @abstractmethod
    def observations(self, calls: Sequence[Call], results: Sequence[ToolResult], last_id: int) -> list[Observation]:
        """Render one observation for each call, to follow the token `last_id`."""

    def batches(self, count: int) -> list[slice]:
        """Split `count` calls into the rounds that this format needs for them."""
        return [slice(0, count)] if self.parallel else [slice(index, index + 1) for index in range(count)]

    def prompt(self, messages: Sequence[Message], tools: Sequence[Schema] = ()) -> Prompt:
        """Render the output of `read_messages` as one prompt, with the ids that generating it would have left.

        Neighbours of one role are joined, and a system message after the first counts as the user's.
        """
        renderer, rest = self.renderer, [*messages]
        system = rest.pop(0)["content"] if rest and rest[0]["role"] == "system" else None
        question = _take_words(rest, "user", "system")
        last: Prompt | Observation = self.first_prompt(question, system, tools)
        ids = [*last.ids]
        while rest:
            words, opens_think = _take_words(rest, "assistant"), last.opens_think
            if rest and (calls := calls_of(rest[0])):
                words = "\n\n".join(filter(None, [words, rest.pop(0)["content"]]))
                results = [ToolResult(rest.pop(0)["content"]) for _ in calls]
                ids += renderer.earlier_reply(words, opens_think).ids[:-1]
                for batch in self.batches(len(calls)):
                    ids += self.call_ids(calls[batch], after_words=bool(words) and not batch.start)
                    *earlier, last = self.observations(calls[batch], results[batch], ids[-1])
                    ids += [token for part in (*earlier, last) for token in part.ids]
            else:
                question = _take_words(rest, "user", "system")
                last = renderer.follow_up(question or "", renderer.end_of_turn)
                reply = renderer.earlier_reply(words or "", opens_think).ids
                # gpt-oss ends a reply with one token when it generates, and with another in its history.
                ids += (reply[:-1] if renderer.channel and renderer.channel.next_message else reply) + last.ids
        return Prompt(ids, question or "", last.opens_think, format=self.name, tools=(*tools,), messages=(*messages,))


class PaperFormat(Format):
    """Calls are written in tags. A call ends its round, and its result follows in the same turn."""

    name: FormatName = "paper"
    call_tags = markup.CALL_TAGS
    openers = [f"<{tag}>" for tag in call_tags]  # noqa: RUF012

    def first_prompt(self, question: str | None, system: str | None, tools: Sequence[Schema]) -> Prompt:
        lines = [
            markup.tool_line(name, markup.schema_description(name, tool.get("description"), tool.get("parameters")))
            for tool in (schema["function"] for schema in tools)
            if markup.tool_usage(name := tool["name"]) not in (system or "")
        ]
        return self.renderer.prompt(question, "\n".join(filter(None, [system, *lines])))

    def write(self, calls: Sequence[Call]) -> str:
        (call,) = calls
        return markup.plain_call(call.tool, call.arguments) or markup.json_call(call.tool, call.arguments)

    def call_ids(self, calls: Sequence[Call], after_words: bool) -> list[int]:
        return self.renderer.encode_data(self.write(calls))

    def read(self, text: str, ending: str, tools: Sequence[Schema]) -> list[Call]:
        if (tag := ending[2:-1]) not in self.call_tags:
            return []
        schemas = {tool["function"]["name"]: tool["function"].get("parameters") or {} for tool in tools}
        call = replace(markup.parse_call(text, tag, schemas), opening=f"<{tag}>")
        if isinstance(call.argument, str) and (schema := schemas.get(call.tool)) is not None:
            names = [*(schema.get("required") or ()), *(schema.get("properties") or ())]
            call = replace(call, argument=dict.fromkeys(names[:1], call.argument))
        return [call]

    def observations(self, calls: Sequence[Call], results: Sequence[ToolResult], last_id: int) -> list[Observation]:
        (call,), (result,) = calls, results
        return [replace(self.renderer.observation(result.text, call.tool, result.status), call=call)]


class ChatFormat(Format):
    """Calls are written in the chat template's syntax, and their results come in the next message."""

    name: FormatName = "chat"

    def __init__(self, renderer: Renderer) -> None:
        from hybridlink.model.call_syntax import syntax_of  # It loads torch, which `data` commands go without.

        self.syntax = syntax_of(renderer)
        self.parallel, self.openers = self.syntax.parallel, self.syntax.openers
        super().__init__(self.syntax.renderer)

    def first_prompt(self, question: str | None, system: str | None, tools: Sequence[Schema]) -> Prompt:
        try:
            return replace(self.renderer.prompt(question, system, tools), format=self.name, tools=(*tools,))
        except (TemplateError, TypeError) as error:
            raise InputError(f"the chat template cannot show these tools: {error}") from None

    def write(self, calls: Sequence[Call]) -> str:
        return self.renderer.unmarked(self.syntax.write(calls))

    def call_ids(self, calls: Sequence[Call], after_words: bool) -> list[int]:
        text = self.syntax.separator * after_words + self.syntax.write(calls)
        return [*self.renderer.encode_frame(text), self.syntax.end_id]

    def read(self, text: str, ending: str, tools: Sequence[Schema]) -> list[Call]:
        return self.syntax.read(text, tools)

    def observations(self, calls: Sequence[Call], results: Sequence[ToolResult], last_id: int) -> list[Observation]:
        frame = self.syntax.results(calls, [result.text for result in results])
        ids = self.renderer.encode_frame(frame)
        *earlier, last = (
            Observation([], markup.wrap_result(result.text), call.tool, result.status, call)
            for call, result in zip(calls, results, strict=True)
        )
        ids = ids[1:] if last_id in (ids[0], self.syntax.other_end_id) else ids
        return [*earlier, replace(last, ids=ids, opens_think=self.renderer.opens_think(frame))]


def format_of(renderer: Renderer, name: FormatName, template_kwargs: Mapping[str, Any] | None = None) -> Format:
    """Return the format, which is built once for each renderer and set of chat template arguments."""
    renderer = renderer.with_kwargs(template_kwargs) if template_kwargs else renderer
    if name not in renderer.formats:
        renderer.formats[name] = ChatFormat(renderer) if name == "chat" else PaperFormat(renderer)
    return renderer.formats[name]


def _take_words(messages: list[Message], *roles: str) -> str | None:
    """Remove the leading messages of these roles that make no call, and return their joined text, if any."""
    taken = [*itertools.takewhile(lambda message: message["role"] in roles and "tool_calls" not in message, messages)]
    del messages[: len(taken)]
    return "\n\n".join(message["content"] for message in taken) if taken else None
