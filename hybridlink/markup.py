"""The tags of the hybrid format."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from tools.base import PLAIN_TOOLS

THINK, END_THINK, LATENT, END_LATENT = ANCHORS = ("<think>", "</think>", "<latent>", "</latent>")
RESULT, END_RESULT = "<result>", "</result>"
CALL_TAGS = (*PLAIN_TOOLS, "tool")

_TAG = re.compile(rf"<(?=/?(?:think|latent|result|answer|{'|'.join(CALL_TAGS)})>)")


@dataclass(frozen=True)
class Call:
    tool: str
    argument: Any
    problem: str | None = None  # why the call cannot be run


def call_tag(tool: str) -> str:
    return tool if tool in PLAIN_TOOLS else "tool"


def parse_call(text: str, tag: str) -> Call:
    """The last `<tag>...</tag>` of `text`, which holds the closing tag."""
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
        if call["name"] in PLAIN_TOOLS:
            return Call(call["name"], None, f"call it as <{call['name']}>...</{call['name']}>")
        return Call(call["name"], call.get("arguments", {}))
    return Call(tag, None, 'a call looks like <tool>{"name": ..., "arguments": {...}}</tool>')


def last_boxed(text: str) -> str | None:
    """The content of the last `\\boxed{}`, or None if there is none or it never closes."""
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
    """A system prompt that describes the format and each tool, given as (name, description)."""
    lines = [f"Reason inside {THINK}{END_THINK}."]
    if latent:
        lines[0] += f" Put routine steps inside {LATENT}{END_LATENT} and key steps in text."
    lines += [tool_line(*tool) for tool in tools]
    return "\n".join([*lines, "End with <answer>\\boxed{...}</answer>."])


def tool_line(name: str, description: str) -> str:
    usage = f"<{name}>...</{name}>" if name in PLAIN_TOOLS else f'<tool>{{"name": "{name}", "arguments": ...}}</tool>'
    return f"{usage} {description}. The reply comes in {RESULT}{END_RESULT}; never write it yourself."
