"""ToolACE writes calls as `[Get Price(item="kettle"), ...]`, and returns all their results in one list."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from hybridlink.data.conversion import Unusable
from hybridlink.data.convert.message import Call, Message, as_text
from hybridlink.data.io.rows import unpack

_TOKEN = re.compile(r""""(?:[^"\\]|\\.)*"|(?<!\w)'(?:[^'\\]|\\.)*'|[()\[\]{},]""", re.DOTALL)
_CALL = re.compile(r"([^\W\d][^()=]*)\((.*)\)", re.DOTALL)
_ARGUMENT = re.compile(r"([^=\"']+)=(.+)", re.DOTALL)


def bracketed_calls(text: str) -> list[Call]:
    """Parse `text` if all of it is a list of calls. It is not Python: names have spaces, and a key may be `from`."""
    if not (text.startswith("[") and text.endswith(")]")):
        return []
    calls = []
    for written in _items(text[1:-1]):
        if not (call := _CALL.fullmatch(written)):
            return []
        arguments = {}
        for item in _items(call[2]):
            if not ((pair := _ARGUMENT.fullmatch(item)) and isinstance(value := unpack(f"[{pair[2]}]"), list)):
                return []
            arguments[pair[1].strip()] = value[0]
        calls.append(Call(call[1].strip(), arguments))
    return calls


def one_result_each(calls: list[Call], results: list[Message]) -> list[Message]:
    """A single message that lists a result for each call becomes a message for each, in the order of the calls."""
    entries = unpack(results[0].text) if len(results) == 1 and results[0].call_id is None else None
    if not (isinstance(entries, list) and len(entries) == len(calls)):
        return results
    if not all(isinstance(entry, Mapping) and entry.keys() == {"name", "results"} for entry in entries):
        return results if len(calls) == 1 else [Message("tool", as_text(entry)) for entry in entries]
    return [Message("tool", as_text(_take_named(entries, call.name))) for call in calls]


def _take_named(entries: list[Any], name: str) -> Any:
    for place, entry in enumerate(entries):
        if str(entry["name"]).strip() == name:
            return entries.pop(place)["results"]
    raise Unusable("tool calls and their results do not pair up")


def _items(text: str) -> Iterator[str]:
    """Split at the commas that are outside quotes and brackets."""
    depth = start = 0
    for token in _TOKEN.finditer(text):
        depth += (token[0] in "([{") - (token[0] in ")]}")
        if token[0] == "," and depth == 0:
            yield text[start : token.start()].strip()
            start = token.end()
    if last := text[start:].strip():
        yield last
