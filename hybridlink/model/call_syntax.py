"""A chat template writes tool calls in its own syntax, and a parser that passes a probe reads them."""

import contextlib
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import Any

from jinja2 import TemplateError
from transformers.utils.chat_parsing import parse_response

from hybridlink.errors import InputError
from hybridlink.markup import END_THINK, THINK, Call
from hybridlink.model.call_parsers import PARSERS, Parsed, Parser, typed
from hybridlink.model.chat_template import with_system_prompt
from hybridlink.model.messages import call_entry
from hybridlink.model.renderer import Renderer
from tools.base import Schema, tool_schema

# This response template, in transformers' sense, parses the calls of Hermes, Qwen2.5 and Qwen3.
HERMES: dict[str, Any] = {
    "start_anchor": "assistant\n",
    "fields": {
        "tool_calls": {
            "open": "<tool_call>",
            "close": "</tool_call>",
            "repeats": True,
            "content": "json",
            "transform": {"type": "function", "function": "{content}"},
        },
        "content": {"content": "text"},
    },
}
_QUESTION, _WORDS, _RESULT, _LESS_THAN = (f"\ue000{name}\ue000" for name in ("question", "words", "result", "lt"))
_PROBES = [Call("first_tool", {"city": "New York", "days": 2}), Call("other_tool", {"city": "Rome", "days": 3})]
_PARAMETERS = {"city": {"type": "string", "description": "Where."}, "days": {"type": "integer", "description": "When."}}
_HARD_PROBE = Call("odd-name.v2", {"city": "  it's \\n\n", "days": None})
_PROBE_TOOLS = [
    tool_schema(call.tool, "A probe.", {"type": "object", "properties": _PARAMETERS, "required": [*_PARAMETERS]})
    for call in _PROBES
]
_PYTHON_TAG, _END_OF_MESSAGE = "<|python_tag|>", "<|eom_id|>"  # Llama 3 may put these around a call.
_MALFORMED = (ValueError, TypeError, KeyError, RecursionError)
_THINK_BLOCK = re.compile(rf"\s*(?:{THINK})?\s*{END_THINK}")


class CallSyntax:
    """This class writes and reads one template's calls. `own` is false for the default, which a preamble adds."""

    def __init__(self, renderer: Renderer, response_template: dict[str, Any], own: bool) -> None:
        self.renderer, self.response_template, self.own = renderer, response_template, own
        self._reply_opening = renderer.reply_opening()
        self._reply_end = re.compile("|".join(map(re.escape, filter(None, renderer.reply_endings()))))
        self._words = _WORDS
        self._parse: Parser = self._library_parse
        reply, results = self._exchange(_PROBES[:1], [_RESULT])
        after_words = reply.partition(_WORDS)[2]
        # The separator stands between a message's words and its calls.
        self.separator = after_words.removesuffix(after_words.lstrip()) if after_words else "\n"
        channel = renderer.channel
        self._own_message = bool(own and channel and channel.next_message)  # In gpt-oss, a call is a message.
        if channel and self._own_message:
            self.separator = channel.closing + channel.next_message
        if self._own_message or _WORDS in results:  # Gemma 4's template writes the words after the results.
            self._words = ""
            results = self._exchange(_PROBES[:1], [_RESULT])[1]
        first = renderer.encode(results)[0]
        self.end_id = first if first in renderer.stop_ids else renderer.end_of_turn  # It ends a round with calls.
        self.end_token = renderer.tokenizer.convert_ids_to_tokens(self.end_id)
        self.results_opening = self._reply_end.findall(results)[0]
        shared = _shared_start(*(self._written([call]) for call in _PROBES))
        tag = re.match(r"<[^<>]+>|\[[^\[\]]+\]", shared)
        self.opening, self._tagged = tag[0] if tag else shared, bool(tag) or self._own_message
        added = renderer.tokenizer.get_added_vocab()
        self.openers = [*[_PYTHON_TAG] * (own and _PYTHON_TAG in added), self.opening]
        self.other_end_id = added.get(_END_OF_MESSAGE) if own else None
        self.works = bool(shared) and _RESULT in results and self._reads_back(_PROBES[:1])
        if self.works and own:
            parsers = (parse for parse in (self._parse, *PARSERS) if self._reads_exactly(parse))
            self._parse = next(parsers, self._parse)
        self.parallel = self.works and self._reads_back(_PROBES)

    @property
    def example(self) -> str:
        return self._written([Call("NAME", {"PARAMETER": "VALUE"})])

    def write(self, calls: Sequence[Call]) -> str:
        """Write calls for `encode_frame`. In JSON, an argument that holds the closing tag gets its `<` escaped."""
        written = self._written(calls)
        if "<" not in json.dumps([call.arguments for call in calls], default=str) or self._parses_to(written, calls):
            return written
        hidden = [json.dumps(call.arguments, default=str).replace("<", _LESS_THAN) for call in calls]
        escaped = self._written([Call(call.tool, json.loads(text)) for call, text in zip(calls, hidden, strict=True)])
        escaped = escaped.replace(_LESS_THAN, "\\u003c")
        return escaped if self._parses_to(escaped, calls) else written

    def read(self, text: str, tools: Sequence[Schema]) -> list[Call]:
        """Parse a round's text. If any call is malformed, one call with a problem stands for them all."""
        if self.opening not in text:
            return []
        opening = next(opener for opener in self.openers if opener in text)
        parameters = {tool["function"]["name"]: tool["function"].get("parameters") or {} for tool in tools}
        try:
            calls = [
                Call(name, typed(arguments, parameters.get(name, {})), opening=opening)
                for name, arguments in self._parse(text)
            ]
        except _MALFORMED:
            calls = []
        if calls or not self._tagged:  # Without a tag, JSON in a reply looks like the start of a call.
            return calls
        return [Call("tool", None, f"The call is malformed. A call looks like: {self.example}", self.opening)]

    def results(self, calls: Sequence[Call], outputs: Sequence[str]) -> str:
        """Render all that stands between a round's calls and the next round."""
        named = [Call(call.tool, _PROBES[0].argument) for call in calls]
        return self._exchange(named, outputs, named if self.parallel else named[:1])[1]

    def full_response_template(self) -> dict[str, Any]:
        """Return the template for `tokenizer.parse_response`, which gets a whole reply and its prompt."""
        if self.response_template is not HERMES:
            return self.response_template
        fields = {
            "reasoning_content": {"open": THINK, "close": END_THINK, "content": "text"},
            "tool_calls": HERMES["fields"]["tool_calls"],
            "content": {"close": self.end_token, "content": "text"},
        }
        return {"defaults": {"role": "assistant"}, "start_anchor": self._reply_opening or "\n", "fields": fields}

    def _library_parse(self, text: str) -> Parsed:
        entries = parse_response(text + self.end_token, self.response_template, prefix="").get("tool_calls", [])
        calls = [(entry["function"]["name"], entry["function"].get("arguments") or {}) for entry in entries]
        if not all(isinstance(name, str) and isinstance(arguments, dict) for name, arguments in calls):
            raise ValueError("not a call")
        return calls

    def _reads_exactly(self, parse: Parser) -> bool:
        """Check that whitespace, escapes and a punctuated name survive `parse`."""
        with contextlib.suppress(*_MALFORMED):
            ((name, arguments),) = parse(self._written([_HARD_PROBE]))
            return Call(name, typed(arguments, {"properties": _PARAMETERS})) == _HARD_PROBE
        return False

    def _written(self, calls: Sequence[Call]) -> str:
        written = self._exchange(calls, [_RESULT] * len(calls))[0].replace(_WORDS, "")
        return written if self._own_message else written.strip()

    def _parses_to(self, written: str, calls: Sequence[Call]) -> bool:
        return self.read(self.renderer.unmarked(written), _PROBE_TOOLS) == [*calls]

    def _reads_back(self, calls: Sequence[Call]) -> bool:
        try:
            return self._parses_to(self._written(calls), calls)
        except TemplateError:  # Llama 3's template raises at a second call.
            return False

    def _exchange(
        self, calls: Sequence[Call], outputs: Sequence[str], shown: Sequence[Call] | None = None
    ) -> tuple[str, str]:
        """Render a round, and split it into the reply without its think block and all that follows the reply."""
        entries = [call_entry(call, f"call{index:05}") for index, call in enumerate(calls)]  # Mistral wants 9 letters.
        messages = [
            {"role": "user", "content": _QUESTION},
            {"role": "assistant", "content": self._words, "tool_calls": entries[: len(shown or calls)]},
            *(
                {"role": "tool", "tool_call_id": entry["id"], "name": entry["function"]["name"], "content": output}
                for entry, output in zip(entries, outputs, strict=True)
            ),
        ]
        text = self.renderer.apply(self.renderer.as_data(messages), _PROBE_TOOLS).partition(_QUESTION)[2]
        text = text.removeprefix(re.sub(r"<[^<>]*\Z", "", _shared_start(text, self._reply_opening)))  # No tag is cut.
        start = block.end() if (block := _THINK_BLOCK.match(text)) else 0
        if not self.own:  # The calls are part of the content, around which the template may write more.
            start = max(text.find(_WORDS), 0)
        if not (end := self._reply_end.search(text, start)):
            raise TemplateError("the template does not end a reply")
        return text[start : end.start()], text[end.start() :]


def syntax_of(renderer: Renderer) -> CallSyntax:
    """Use the template's own syntax if a response template reads its calls back, and otherwise Hermes'."""
    if _writes_calls(renderer):
        for response_template in _response_templates(renderer.tokenizer):
            with contextlib.suppress(TemplateError, TypeError):
                if (syntax := CallSyntax(renderer, response_template, own=True)).works:
                    return syntax
    with contextlib.suppress(TemplateError, TypeError):
        default = renderer.with_template(with_system_prompt(renderer, None, tool_calls=True))
        if (syntax := CallSyntax(default, HERMES, own=False)).works:
            return syntax
    raise InputError(f"{renderer.tokenizer.name_or_path}: its chat template cannot hold tool calls in the chat format")


def _shared_start(first: str, second: str) -> str:
    pairs = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))
    return "".join(letter for letter, _ in pairs)


def _writes_calls(renderer: Renderer) -> bool:
    """Check that the template shows the tools, a call and a result."""
    if not renderer.tokenizer.chat_template:
        return False
    messages: list[dict[str, Any]] = [
        {"role": "user", "content": _QUESTION},
        {"role": "assistant", "content": "", "tool_calls": [call_entry(_PROBES[0], "call00000")]},
        {"role": "tool", "tool_call_id": "call00000", "name": _PROBES[0].tool, "content": _RESULT},
    ]
    try:
        text = renderer.apply(messages, _PROBE_TOOLS)
    except (TemplateError, TypeError):
        return False
    return all(part in text for part in (_PROBES[1].tool, _PROBES[0].argument["city"], _RESULT))


def _response_templates(tokenizer: Any) -> Iterator[dict[str, Any]]:
    yield HERMES
    if shipped := getattr(tokenizer, "response_template", None):
        yield shipped
    from trl.chat_template_utils import add_response_schema

    with contextlib.suppress(ValueError):  # TRL does not know this chat template.
        yield add_response_schema(SimpleNamespace(chat_template=tokenizer.chat_template)).response_template
