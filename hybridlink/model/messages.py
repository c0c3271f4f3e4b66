"""This module validates OpenAI's messages and tool schemas, and turns an episode into messages."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from hybridlink import markup
from hybridlink.episode import Episode, Observation, Prompt, Text
from hybridlink.errors import InputError, suggest
from hybridlink.markup import END_THINK, THINK, Call
from tools.base import Schema

# As in transformers and TRL, `content` is text and a call's `arguments` are a dict.
Message = dict[str, Any]

_ROLES = {role: role for role in ("system", "user", "assistant", "tool")} | {"developer": "system", "function": "tool"}


def read_schemas(tools: Iterable[Any]) -> list[Schema]:
    """Validate tool schemas, which may come without the wrapping `function`."""
    schemas = []
    for number, tool in enumerate(tools, 1):
        function = (tool.get("function") or tool) if isinstance(tool, Mapping) else None
        if not (isinstance(function, Mapping) and isinstance(function.get("name"), str) and function["name"]):
            raise InputError(f"tool {number}: expected a JSON schema with a name")
        parameters = function.get("parameters") or {}
        if not (
            isinstance(parameters, Mapping)
            and isinstance(parameters.get("properties") or {}, Mapping)
            and isinstance(parameters.get("required") or [], list)
        ):
            raise InputError(f"tool {function['name']}: `parameters` should be the JSON schema of an object")
        fields = {key: value for key, value in function.items() if key != "type" and value is not None}
        schemas.append({"type": "function", "function": fields})
    return schemas


def read_messages(given: Iterable[Any]) -> list[Message]:
    """Validate messages, put results in the order of their calls, and join the leading system messages."""
    messages = [_read(message, f"message {number}") for number, message in enumerate(given, 1)]
    if leading := [*itertools.takewhile(lambda message: message["role"] == "system", messages)]:
        messages[: len(leading)] = [{"role": "system", "content": "\n\n".join(part["content"] for part in leading)}]
    ordered: list[Message] = []
    while (index := len(ordered)) < len(messages):
        where, message = f"message {index + max(len(leading), 1)}", messages[index]
        if message["role"] == "tool":
            raise InputError(f"{where}: a tool's result without a call before it")
        calls = message.get("tool_calls", [])
        results = [*itertools.takewhile(lambda later: later["role"] == "tool", messages[index + 1 :])] if calls else []
        ordered += [message, *_in_order(calls, results, where)]
    return ordered


def join_parts(content: Any) -> Any:
    """Join a list of text parts with line breaks, as vLLM does. Any other content is returned unchanged."""
    if isinstance(content, list) and all(isinstance(part, Mapping) and "text" in part for part in content):
        return "\n".join(str(part["text"]) for part in content)
    return content


def calls_of(message: Message) -> list[Call]:
    return [Call(call["function"]["name"], call["function"]["arguments"]) for call in message.get("tool_calls", [])]


def call_entry(call: Call, call_id: Any) -> dict[str, Any]:
    return {"id": call_id, "type": "function", "function": {"name": call.tool, "arguments": call.arguments}}


def to_messages(episode: Episode, pending: Sequence[Call] = ()) -> list[Message]:
    """Convert an episode or a turn that waits for the calls `pending`. A span reads `<latent></latent>`."""
    messages: list[Message] = []
    ids = (f"call_{number}" for number in itertools.count(1))
    for turn in episode.turns():
        prompt = next(turn.of_type(Prompt))
        messages += prompt.messages or [{"role": "user", "content": prompt.text}]
        taken = {message.get("tool_call_id") for message in messages}
        for text, opens_think, results in _rounds(turn):
            calls = [result.call or Call(result.tool, None) for result in results]
            if not results and turn.segments[-1] is episode.segments[-1]:
                calls = [*pending]
            entries = [call_entry(call, next(free for free in ids if free not in taken)) for call in calls]
            messages.append(_reply(text, opens_think, calls) | ({"tool_calls": entries} if calls else {}))
            for entry, result in zip(entries, results, strict=False):
                output = markup.unwrap_result(result.text)
                messages.append({"role": "tool", "tool_call_id": entry["id"], "name": result.tool, "content": output})
    return messages


def reply_text(episode: Episode) -> str:
    """Return what the user reads at the end of the last turn: no reasoning, and no `<answer>` tags."""
    turn = episode.last_turn()
    if not (rounds := [*_rounds(turn)]) or rounds[-1][2]:
        return ""
    content = _reply(*rounds[-1][:2], [])["content"]
    return re.sub(r"</?answer>", "", content).strip() if turn.format == "paper" else content


def _read(message: Any, where: str) -> Message:
    if not isinstance(message, Mapping):
        raise InputError(f"{where}: expected an object with `role` and `content`")
    if (role := str(message.get("role"))) not in _ROLES:
        raise InputError(f"{where}: unknown role {role!r}; {suggest(role, _ROLES)}")
    if not isinstance(content := join_parts(message.get("content")), str | None):
        raise InputError(f"{where}: only text is supported as content")
    read: Message = {"role": _ROLES[role], "content": content or ""}
    if read["role"] == "tool":
        read["tool_call_id"] = message.get("tool_call_id")
    if role == "assistant" and (calls := message.get("tool_calls")):
        if not isinstance(calls, list | tuple):
            raise InputError(f"{where}: `tool_calls` should be a list")
        read["tool_calls"] = [_read_call(call, where) for call in calls]
    return read


def _read_call(call: Any, where: str) -> dict[str, Any]:
    function = (call.get("function") or call) if isinstance(call, Mapping) else None
    if not (isinstance(function, Mapping) and isinstance(function.get("name"), str)):
        raise InputError(f"{where}: a tool call has no name")
    if not isinstance(arguments := function.get("arguments") or {}, str | Mapping):
        raise InputError(f"{where}: the arguments of {function['name']} are not a JSON object")
    return call_entry(Call(function["name"], read_arguments(arguments)), call.get("id"))


def read_arguments(arguments: str | Mapping[str, Any]) -> dict[str, Any]:
    """Parse an earlier call's arguments. If a model broke their JSON, the call is shown without any.

    A client sends such a call back with the error that it caused, so that the model can try again.
    """
    try:
        parsed = json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        return {}
    return dict(parsed) if isinstance(parsed, Mapping) else {}


def _in_order(calls: list[dict[str, Any]], results: list[Message], where: str) -> list[Message]:
    """Match results to calls by id if both sides have distinct ids, and else by position."""
    if len(calls) != len(results):
        raise InputError(f"{where}: its {len(calls)} tool call(s) are followed by {len(results)} result(s)")
    ids = [str(call["id"]) for call in calls if call["id"] is not None]
    by_id = {str(result["tool_call_id"]): result for result in results if result["tool_call_id"] is not None}
    if len(by_id) == len({*ids}) == len(calls):
        if unanswered := [call_id for call_id in ids if call_id not in by_id]:
            raise InputError(f"{where}: no tool message answers the call {unanswered[0]!r}")
        results = [by_id[call_id] for call_id in ids]
    return [result | {"name": call["function"]["name"]} for call, result in zip(calls, results, strict=True)]


def _rounds(turn: Episode) -> Iterator[tuple[str, bool, list[Observation]]]:
    """Yield each round's text, whether it began inside a think block, and its results."""
    opens_think, text = next(turn.of_type(Prompt)).opens_think, None
    for is_result, segments in itertools.groupby(turn.segments[1:], lambda part: isinstance(part, Observation)):
        part = Episode([*segments])
        if is_result:
            results = [*part.of_type(Observation)]
            yield text or "", opens_think, results
            opens_think, text = results[-1].opens_think, None
        elif any(part.of_type(Text)):
            text = "".join(segment.text for segment in part.segments)
    if text is not None:
        yield text, opens_think, []


def _reply(text: str, opens_think: bool, calls: Sequence[Call]) -> Message:
    if opening := calls[0].opening if calls else "":
        # The call is looked for after the reasoning, which may hold a draft. A paper-format call may be inside it.
        start = text.find(opening, max(text.rfind(END_THINK), 0))
        text = text[: start if start >= 0 else text.rfind(opening)] if opening in text else text
    parts: dict[bool, list[str]] = {True: [], False: []}  # The key says whether they are reasoning.
    thinking = opens_think
    for piece in re.split(f"({THINK}|{END_THINK})", text):
        if piece in (THINK, END_THINK):
            thinking = piece == THINK
        else:
            parts[thinking].append(piece)
    reasoning = "".join(parts[True]).strip()
    reply = {"role": "assistant", "content": "".join(parts[False]).strip()}
    return reply | {"reasoning_content": reasoning} if reasoning else reply
