"""The two formats of an episode: how each shows tools, and writes, reads and answers calls."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace

from jinja2 import TemplateError

from hybridlink import markup
from hybridlink.episode import Observation, Prompt
from hybridlink.errors import InputError
from hybridlink.markup import Call, FormatName
from hybridlink.model.messages import Message, Schema, calls_of
from hybridlink.model.renderer import Renderer
from tools.base import ToolResult


class Format(ABC):
    name: FormatName
    call_tags: tuple[str, ...] = ()  # the closing tag of one of these ends a round; otherwise only an end token does
    parallel = False  # a round may have several calls

    def __init__(self, renderer: Renderer) -> None:
        self.renderer = renderer

    @property
    @abstractmethod
    def openers(self) -> list[str]:
        """The texts with which a call can begin."""

    @abstractmethod
    def first_prompt(self, question: str | None, system: str | None, tools: Sequence[Schema]) -> Prompt:
        """Without a question, the assistant speaks first."""

    @abstractmethod
    def write(self, calls: Sequence[Call]) -> str:
        """The calls of one round as the model would write them."""

    @abstractmethod
    def call_ids(self, calls: Sequence[Call], after_words: bool) -> list[int]:
        """The same as ids, up to the one that ends the round."""

    @abstractmethod
    def read(self, text: str, ending: str, tools: Sequence[Schema]) -> list[Call]:
        """The calls of a round that `ending`, a closing tag or an end token, has ended."""

    @abstractmethod
    def observations(self, calls: Sequence[Call], results: Sequence[ToolResult], last_id: int) -> list[Observation]:
        """One for each call, to follow `last_id`."""

    def batches(self, count: int) -> list[slice]:
        """The rounds that it takes to make so many calls."""
        return [slice(0, count)] if self.parallel else [slice(index, index + 1) for index in range(count)]

    def prompt(self, messages: Sequence[Message], tools: Sequence[Schema] = ()) -> Prompt:
        """One prompt for all that `read_messages` gave, with the ids that generating those turns would have left.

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
                ids += renderer.earlier_reply(words or "", opens_think).ids + last.ids
        return Prompt(ids, question or "", last.opens_think, format=self.name, tools=(*tools,), messages=(*messages,))


class PaperFormat(Format):
    """Tags: a call ends its round, and its result follows in the same turn."""

    name: FormatName = "paper"
    call_tags = markup.CALL_TAGS

    @property
    def openers(self) -> list[str]:
        return [f"<{tag}>" for tag in self.call_tags]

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
    """The chat template's way: words and calls make a message, and the results come in the next."""

    name: FormatName = "chat"

    def __init__(self, renderer: Renderer) -> None:
        from hybridlink.model.call_syntax import syntax_of  # it loads torch, which `data` commands go without

        self.syntax = syntax_of(renderer)
        self.parallel = self.syntax.parallel
        super().__init__(self.syntax.renderer)

    @property
    def openers(self) -> list[str]:
        return [self.syntax.opening]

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
        return self.syntax.read(text + ending, tools)

    def observations(self, calls: Sequence[Call], results: Sequence[ToolResult], last_id: int) -> list[Observation]:
        frame = self.syntax.results(calls, [result.text for result in results])
        ids = self.renderer.encode_frame(frame)
        *earlier, last = (
            Observation([], markup.wrap_result(result.text), call.tool, result.status, call)
            for call, result in zip(calls, results, strict=True)
        )
        opens_think = frame.rstrip().endswith(markup.THINK)
        return [*earlier, replace(last, ids=ids[1:] if ids[0] == last_id else ids, opens_think=opens_think)]


_FORMATS: dict[FormatName, type[PaperFormat | ChatFormat]] = {"paper": PaperFormat, "chat": ChatFormat}


def format_of(renderer: Renderer, name: FormatName) -> Format:
    if name not in renderer.formats:
        renderer.formats[name] = _FORMATS[name](renderer)
    return renderer.formats[name]


def _take_words(messages: list[Message], *roles: str) -> str | None:
    """Remove the leading messages of these roles that make no call, and join them. None if there is none."""
    taken = [*itertools.takewhile(lambda one: one["role"] in roles and "tool_calls" not in one, messages)]
    del messages[: len(taken)]
    return "\n\n".join(message["content"] for message in taken) if taken else None
