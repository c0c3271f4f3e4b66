"""Every chat layout is read into these messages and calls."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from hybridlink.data.conversion import Unusable
from hybridlink.data.io.rows import unpack

Role = Literal["system", "user", "assistant", "tool"]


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
        if not (isinstance(function, Mapping) and isinstance(function.get("name"), str)):
            raise Unusable("a tool call is not a JSON object with a name")
        # Llama writes `parameters`, and Anthropic writes `input`.
        given = function.get("arguments") or function.get("parameters") or function.get("input")
        if not isinstance(arguments := unpack(given or {}), dict):
            raise Unusable("a tool call's arguments are not a JSON object")
        calls.append(Call(function["name"], arguments, call.get("id")))
    return calls


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
