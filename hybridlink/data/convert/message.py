"""Every chat layout is read into these messages and calls, also from OpenAI's and Anthropic's lists of parts."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from hybridlink.data.conversion import Unusable
from hybridlink.data.io.rows import unpack

Role = Literal["system", "user", "assistant", "tool"]
_TEXT = ("text", "input_text", "output_text")
_REASONING = ("reasoning", "thinking")
_MEDIA = ("image", "audio", "video", "file", "document")


@dataclass(frozen=True)
class Call:
    name: str
    arguments: dict[str, Any]
    id: Any = None


@dataclass(frozen=True)
class Message:
    role: Role
    text: str = ""
    reasoning: str = ""
    calls: list[Call] = field(default_factory=list)
    call_id: Any = None  # A tool's message names the call that it answers.
    trained: bool = True  # A reply that is marked with `weight: 0` is only context.


def json_calls(value: Any) -> list[Call]:
    """Read one call or a list of them, in OpenAI's form or bare, and parsed or still as text."""
    value = unpack(value)
    calls = []
    for call in value if isinstance(value, list) else [value]:
        function = (call.get("function") or call) if isinstance(call, Mapping) else None
        if not (isinstance(function, Mapping) and isinstance(function.get("name"), str) and function["name"]):
            raise Unusable("a tool call is not a JSON object with a name")
        # Llama writes `parameters`, and Anthropic writes `input`.
        given = function.get("arguments") or function.get("parameters") or function.get("input")
        if not isinstance(arguments := unpack(given or {}), dict):
            raise Unusable("a tool call's arguments are not a JSON object")
        calls.append(Call(function["name"], arguments, call.get("id")))
    return calls


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def read_content(content: Any, role: Role) -> Iterator[Message]:
    """Yield the messages in a content, which is text or a list of parts. A tool's content may be any JSON value."""
    if not _has_parts(content, role):
        yield Message(role, "" if content is None else as_text(content))
    elif all(part["type"] in _TEXT for part in content):
        yield Message(role, "\n".join(map(_words, content)))
    else:
        yield from (_read_part(part, role) for part in content)


def plain_text(content: Any, role: Role) -> str:
    return "\n".join(message.text or message.reasoning for message in read_content(content, role))


def _has_parts(content: Any, role: Role) -> bool:
    if not (isinstance(content, list) and all(isinstance(part, Mapping) and "type" in part for part in content)):
        return False
    kinds = [str(part["type"]) for part in content]  # In a tool's own JSON, `type` may mean anything.
    return role != "tool" or any(word in kind for kind in kinds for word in ("text", "tool_result", *_MEDIA))


def _read_part(part: Mapping[str, Any], role: Role) -> Message:
    kind = part["type"]
    if kind in _TEXT:
        return Message(role, _words(part))
    if kind in _REASONING and role == "assistant":
        return Message(role, reasoning=_words(part))
    if kind in ("tool_call", "tool_use") and role == "assistant":
        return Message(role, calls=json_calls(part.get("value") or part))
    if kind == "tool_result":
        return Message("tool", plain_text(part.get("content"), "tool"), call_id=part.get("tool_use_id"))
    raise Unusable(f"a message has a part that is not text ({str(kind)[:30]})")


def _words(part: Mapping[str, Any]) -> str:
    words = next((part[key] for key in ("text", "value", "content", *_REASONING) if part.get(key) is not None), None)
    if words is None:
        raise Unusable("a part of a message has no `text` or `value`")
    return as_text(words)
