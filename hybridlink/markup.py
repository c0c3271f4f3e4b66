"""This module has the tags of the hybrid format, and writes and parses the paper's tool calls."""

import json
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

from tools.base import PLAIN_TOOLS

THINK, END_THINK, LATENT, END_LATENT = ANCHORS = ("<think>", "</think>", "<latent>", "</latent>")
RESULT, END_RESULT = "<result>", "</result>"
CALL_TAGS = (*PLAIN_TOOLS, "tool")
PLAIN_PARAMETERS = {"python": "code", "search": "query"}  # A JSON call gives their text under these names.

FormatName = Literal["paper", "chat"]

_TAG = re.compile(rf"<(?=/?(?:think|latent|result|answer|{'|'.join(CALL_TAGS)})>)")


@dataclass(frozen=True)
class Call:
    tool: str
    argument: Any
    problem: str | None = None  # This says why the call cannot be run.
    opening: str = field(default="", compare=False)  # Its round's calls began with this text.

    @property
    def arguments(self) -> dict[str, Any]:
        return {PLAIN_PARAMETERS[self.tool]: self.argument} if isinstance(self.argument, str) else self.argument or {}

    @property
    def text(self) -> str:
        """A tool that takes plain text gets this argument."""
        return next((value for value in self.arguments.values() if isinstance(value, str)), "")


def call_tag(tool: str) -> str:
    return tool if tool in PLAIN_TOOLS else "tool"


def parse_call(text: str, tag: str, with_schema: Collection[str] = ()) -> Call:
    """Parse the last `<tag>...</tag>` of `text`. A tool that is listed in `with_schema` may always take JSON."""
    _, opened, body = text.rpartition(f"</{tag}>")[0].rpartition(f"<{tag}>")
    if not opened:
        return Call(tag, None, f"</{tag}> came without <{tag}>")
    if tag in PLAIN_TOOLS:
        return Call(tag, body.strip())
    try:
        call = json.loads(body)
    except (ValueError, RecursionError):
        call = None
    if isinstance(call, dict) and isinstance(call.get("name"), str) and isinstance(call.get("arguments", {}), dict):
        if call["name"] in PLAIN_TOOLS and call["name"] not in with_schema:
            return Call(call["name"], None, f"call it as <{call['name']}>...</{call['name']}>")
        return Call(call["name"], call.get("arguments", {}))
    return Call(tag, None, 'a call looks like <tool>{"name": ..., "arguments": {...}}</tool>')


def json_call(name: str, arguments: dict[str, Any]) -> str:
    text = json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False, default=str)
    # JSON's own escape hides a tag from the engine, and leaves the argument as it was.
    return "<tool>" + (text if escape_tags(text) == text else text.replace("<", "\\u003c")) + "</tool>"


def plain_call(name: str, arguments: dict[str, Any]) -> str | None:
    """Write a call in the tool's own tags. Return None unless it takes plain text and gets one text without tags."""
    values = [value for value in arguments.values() if value is not None]
    is_text = len(values) == 1 and isinstance(values[0], str) and escape_tags(values[0]) == values[0]
    return f"<{name}>{values[0]}</{name}>" if name in PLAIN_TOOLS and is_text else None


def schema_description(name: str, description: Any, parameters: Any) -> str:
    """Turn a tool's JSON schema into the description that `tool_line` takes."""
    text = str(description or f"calls {name}").rstrip(". ")
    if name in PLAIN_TOOLS or not parameters:
        return text
    written = parameters if isinstance(parameters, str) else json.dumps(parameters, ensure_ascii=False, default=str)
    return f"{text}. Arguments: {written}"


def last_boxed(text: str) -> str | None:
    """Return the content of the last `\\boxed{}`, or None if there is none or it never closes."""
    openings = list(re.finditer(r"\\boxed\s*\{", text))
    if not openings:
        return None
    start, depth = openings[-1].end(), 1
    for brace in re.compile(r"\\.|[{}]", re.DOTALL).finditer(text, start):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return text[start : brace.start()].strip() or None
    return None


def escape_tags(text: str) -> str:
    return _TAG.sub("&lt;", text)


def wrap_result(output: str) -> str:
    return f"{RESULT}{escape_tags(output)}{END_RESULT}"


def unwrap_result(text: str) -> str:
    return text.removeprefix(RESULT).removesuffix(END_RESULT)


def default_system_prompt(tools: Iterable[tuple[str, str]], latent: bool) -> str:
    """Write a system prompt that describes the format and each tool, given as (name, description)."""
    lines = [f"Reason inside {THINK}{END_THINK}."]
    if latent:
        lines[0] += f" Put routine steps inside {LATENT}{END_LATENT} and key steps in text."
    lines += [tool_line(*tool) for tool in tools]
    return "\n".join([*lines, "End with <answer>\\boxed{...}</answer>."])


def tool_line(name: str, description: str) -> str:
    return f"{tool_usage(name)} {description}. The reply comes in {RESULT}{END_RESULT}; never write it yourself."


def tool_usage(name: str) -> str:
    return f"<{name}>...</{name}>" if name in PLAIN_TOOLS else f'<tool>{{"name": "{name}", "arguments": ...}}</tool>'
