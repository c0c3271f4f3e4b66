"""This module reads the reasoning, calls and results that stand as tags in a message's text.

Hermes, ARPO, Search-R1 and ReTool write calls so, and OpenThoughts and others have their own markers for reasoning.
"""

import itertools
import re
from collections.abc import Iterator

from hybridlink.data.conversion import Unusable
from hybridlink.data.convert.message import Call, Message, json_calls
from hybridlink.data.io.rows import unpack
from hybridlink.markup import END_THINK, THINK

_RESULT_TAGS = ("tool_response", "result", "information", "interpreter", "observation", "output")
_PLAIN_TOOLS = {"python": "python", "code": "python", "search": "search"}  # Each tag maps to its tool.
_OPENING = re.compile(r"<(tool_call|tool|python|code|search)>")
_RESULT = re.compile(rf"\s*<({'|'.join(_RESULT_TAGS)})>(.*?)</\1>", re.DOTALL)
# A result ends only before the next result or the end of the message, so it may hold its own closing tag.
_WHOLE_RESULT = re.compile(rf"\s*<({'|'.join(_RESULT_TAGS)})>(.*?)</\1>(?=\s*(?:<\1>|\Z))", re.DOTALL)
_CALL_GOES_ON = re.compile(r"\s*(?:\Z|<(?:python|search)>)")
_FENCED = re.compile(r"```(?:py|python3?)?[ \t]*\n(.*?)\s*```", re.DOTALL)
_END_TOKEN = re.compile(r"<\|(?:im_end|endoftext|eot_id)\|>\s*\Z")
MARKERS = {
    "<|begin_of_thought|>": "<|end_of_thought|>",
    "<thinking>": "</thinking>",
    "<thought>": "</thought>",
    "<reasoning>": "</reasoning>",
    "[THINK]": "[/THINK]",
}
_SOLUTION = re.compile(r"<\|(?:begin|end)_of_solution\|>")


def read_reply(reply: str) -> Iterator[Message]:
    """Cut an assistant's text into a message for each call and one for each result."""
    text = _END_TOKEN.sub("", with_think_tags(reply))
    start = position = 0
    while opening := _OPENING.search(text, position):
        position = opening.end()
        if not (found := _call_at(text, opening)):
            continue
        calls, position = found
        reasoning, remark = split_thought(text[start : opening.start()], before_call=True)
        yield Message("assistant", remark, reasoning, calls)
        while result := _RESULT.match(text, position):
            yield Message("tool", result[2].strip())
            position = result.end()
        start = position
    if rest := text[start:].strip():
        reasoning, remark = split_thought(rest, before_call=False)
        yield Message("assistant", remark, reasoning)


def tagged_results(text: str) -> list[str]:
    """Return the results in a message, if it starts with a result's tag."""
    if not _RESULT.match(text):
        return []
    return [result.strip() for _, result in _WHOLE_RESULT.findall(text) or _RESULT.findall(text)]


def _call_at(text: str, opening: re.Match[str]) -> tuple[list[Call], int] | None:
    """Return the calls at an opening tag and their end offset, or None if the tag is only mentioned."""
    tag, read = opening[1], _plain_body if opening[1] in _PLAIN_TOOLS else _json_body
    body, end = read(text, opening) or (None, opening.end())
    if body is None or not _RESULT.match(text, end):
        if END_THINK in text[end:].partition(THINK)[0]:  # The call is a draft within the reasoning.
            return None
        looks_made = body is not None and (tag != "code" or _FENCED.fullmatch(body)) and _CALL_GOES_ON.match(text, end)
        if tag != "tool_call" and not looks_made:
            return None
    if tag not in _PLAIN_TOOLS:
        return json_calls(body), end
    fenced = _FENCED.fullmatch(body or "")
    return [Call(_PLAIN_TOOLS[tag], {"input": fenced[1] if fenced else body})], end


def _plain_body(text: str, opening: re.Match[str]) -> tuple[str, int] | None:
    closing = f"</{opening[1]}>"
    stop = text.find(closing, opening.end())
    body = text[opening.end() : stop]
    return None if stop < 0 or opening[0] in body else (body.strip(), stop + len(closing))


def _json_body(text: str, opening: re.Match[str]) -> tuple[str, int] | None:
    """A JSON call ends at the first closing tag that leaves whole JSON, since an argument may hold that tag too."""
    endings = re.compile(rf"</{opening[1]}>|(?={opening[0]})|\Z").finditer(text, opening.end())
    for ending in itertools.islice(endings, 100):  # The tries are capped, as each one parses from the start.
        if not isinstance(unpack(body := text[opening.end() : ending.start()]), str):
            return body, ending.end()
    return None


def with_think_tags(reply: str) -> str:
    """Replace a marker that opens the reply with think tags. Elsewhere, a marker may be what the reply is about."""
    for opening, closing in MARKERS.items():
        if reply.lstrip().startswith(opening):
            reply = reply.replace(opening, THINK).replace(closing, END_THINK)
    return _SOLUTION.sub("", reply)


def split_thought(prose: str, before_call: bool) -> tuple[str, str]:
    """Split prose into the reasoning and the text after it. A think block may stay open across a call."""
    thought, closed, text = prose.rpartition(END_THINK)
    if THINK in text and before_call:
        thought, text = prose, ""
    elif THINK in text and not closed:
        raise Unusable("a think block is never closed")
    return re.sub(r"</?think>", "", thought).strip(), text.strip()
