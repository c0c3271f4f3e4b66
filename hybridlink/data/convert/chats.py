"""This converter reads chats: OpenAI's `messages`, ShareGPT's `conversations`, and the roles of similar layouts."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from hybridlink import markup
from hybridlink.data.conversion import Record, Unusable
from hybridlink.data.convert.inline import read_reply, tagged_results
from hybridlink.data.convert.message import Message, Role, json_calls, plain_text, read_content
from hybridlink.data.convert.rounds import chat_turns, turns_of
from hybridlink.data.convert.toolace import bracketed_calls
from hybridlink.data.io.rows import Row, unpack
from hybridlink.data.problems import ANSWER_COLUMNS, SYSTEM_COLUMNS, parse_answers, parse_id
from hybridlink.data.trajectories import ChatTrajectory, Trajectory, Turn
from hybridlink.errors import InputError, suggest
from hybridlink.model.messages import read_schemas
from hybridlink.model.schemas import tool_schemas
from tools.base import Schema

Reader = Callable[[Row], list[Message]]

MESSAGE_COLUMNS = ("messages", "conversations", "conversation")
_GOLD_COLUMNS = [column for column in ANSWER_COLUMNS if column != "solution"]
_CALLERS = ("function_call", "tool_call", "tool_calls")  # The content of these roles is a call.
_SPEAKERS: dict[Role, tuple[str, ...]] = {
    "system": ("system", "developer"),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "chatgpt", "model", *_CALLERS),
    "tool": ("tool", "function", "observation", "function_response", "tool_response", "ipython"),
}
_ROLES = {speaker: role for role, speakers in _SPEAKERS.items() for speaker in speakers}


def from_chat(row: Row, index: int, tool_names: Mapping[str, str]) -> Record:
    return from_messages(row, index, read_chat(row), tool_names)


def in_chat_format(row: Row, index: int, tool_names: Mapping[str, str], read: Reader | None = None) -> Record:
    messages = (read or read_chat)(row)
    system = _system(row, [message.text for message in messages if message.role == "system"])
    schemas = [function | {"parameters": unpack(function["parameters"])} for function in _functions(row, tool_names)]
    try:
        tools = read_schemas(schemas)
    except InputError as error:
        raise InputError(f"{row.where}: {error}") from None
    spoken = [_with_built_ins(message, tools, tool_names) for message in messages if message.role != "system"]
    turns = chat_turns(spoken, tool_names)
    return _with_gold(row, index, ChatTrajectory(system=system or None, tools=tools, turns=turns))


def fits_paper_format(messages: list[Message]) -> bool:
    """The paper's format needs a user who speaks first, and a last reply that boxes its answer, as its prompt asks."""
    spoken = [message for message in messages if message.role != "system"]
    return bool(spoken) and spoken[0].role == "user" and spoken[-1].role == "assistant" and "\\boxed" in spoken[-1].text


def _with_built_ins(message: Message, tools: list[Schema], tool_names: Mapping[str, str]) -> Message:
    """A call of `python` or `search` that the row does not describe is the built-in tool's, which joins `tools`."""
    calls = []
    for call in message.calls:
        name = tool_names.get(call.name, call.name)
        described = next(([tool] for tool in tools if tool["function"]["name"] == name), [])
        built_in = tool_schemas([name])
        if described in ([], built_in) and built_in and [*map(type, call.arguments.values())] == [str]:
            tools += [] if described else built_in
            call = replace(call, arguments=dict.fromkeys([markup.PLAIN_PARAMETERS[name]], *call.arguments.values()))
        calls.append(call)
    return replace(message, calls=calls)


def read_chat(row: Row) -> list[Message]:
    row.require("messages", *MESSAGE_COLUMNS)
    entries = row.nested(*MESSAGE_COLUMNS)
    if not isinstance(entries, list):
        raise InputError(f"{row.where}: the messages should be a list")
    messages: list[Message] = []
    for number, entry in enumerate(entries, 1):
        where = f"{row.where}, message {number}"
        if not isinstance(entry, Mapping):
            raise InputError(f"{where}: expected an object with `role` and `content`, or `from` and `value`")
        read = list(_read(entry, where, after_call=bool(messages and messages[-1].calls)))
        trained = 0 not in (entry.get(key) for key in ("weight", "loss_weight", "loss"))
        messages += [replace(message, trained=trained) for message in read]
    return messages


def from_messages(row: Row, index: int, messages: list[Message], tool_names: Mapping[str, str]) -> Record:
    turns = list(turns_of([message for message in messages if message.role != "system"], tool_names))
    instructions = [message.text for message in messages if message.role == "system"]
    return record_of(row, index, turns, instructions, tool_names)


def record_of(
    row: Row, index: int, turns: list[Turn], instructions: list[str], tool_names: Mapping[str, str]
) -> Record:
    """Build a record with the row's id and gold answer, and a system prompt if it has instructions or tools."""
    system = _system(row, instructions)
    trajectory = Trajectory(turns=turns)
    tools = {step.call.tool: f"calls {step.call.tool}" for step in trajectory.rounds() if step.call}
    described = {tool["name"]: markup.schema_description(**tool) for tool in _functions(row, tool_names)}
    if described or system:
        format_rules = markup.default_system_prompt((tools | described).items(), latent=True)
        trajectory = Trajectory(system=f"{system}\n\n{format_rules}".strip(), turns=turns)
    return _with_gold(row, index, trajectory)


def _system(row: Row, instructions: Sequence[str]) -> str:
    return "\n\n".join(dict.fromkeys(str(text).strip() for text in [row.first(*SYSTEM_COLUMNS), *instructions] if text))


def _with_gold(row: Row, index: int, trajectory: Trajectory) -> Record:
    if all(step.weight == 0 for step in trajectory.rounds()):
        raise Unusable("every reply is marked to take no loss")
    record = {"id": parse_id(row, index), **trajectory.record()}
    if "question" in record and (answers := gold_answers(row)):
        record["answer"] = answers[0] if len(answers) == 1 else list(answers)
    return record


def gold_answers(row: Row) -> tuple[str, ...]:
    return () if row.first(*_GOLD_COLUMNS) is None else parse_answers(row)


def _read(entry: Mapping[str, Any], where: str, after_call: bool) -> Iterator[Message]:
    speaker = str(entry.get("role") or entry.get("from")).strip().lower()
    if speaker not in _ROLES:
        raise InputError(f"{where}: unknown role {speaker!r}; {suggest(speaker, _ROLES)}")
    role, content = _ROLES[speaker], entry.get("value") if entry.get("content") is None else entry["content"]
    if role == "assistant":
        reasoning = entry.get("reasoning_content") or entry.get("reasoning") or entry.get("thinking")
        yield Message(role, reasoning=plain_text(reasoning, role).strip())
    for part in read_content(content, role):
        if part.role == "assistant" and part.text:
            yield from _reply(part.text, is_call=speaker in _CALLERS)
        elif part.role == "tool" or after_call or part.text.lstrip().startswith("<tool_response>"):
            yield from _results(replace(part, call_id=part.call_id or entry.get("tool_call_id")))
        else:
            yield part
    if calls := [call for key in ("tool_calls", "function_call") if entry.get(key) for call in json_calls(entry[key])]:
        yield Message(role, calls=calls)


def _reply(text: str, is_call: bool) -> list[Message]:
    if is_call and not isinstance(unpack(text), str):  # JSON comes first, since its arguments may hold tags.
        return [Message("assistant", calls=json_calls(text))]
    messages = list(read_reply(text))
    if len(messages) == 1 and not (only := messages[0]).calls:
        calls = bracketed_calls(only.text) or (json_calls(only.text) if is_call else [])
        return [replace(only, text="", calls=calls) if calls else only]
    return messages


def _results(message: Message) -> list[Message]:
    """Some layouts give results in tags, and in the user's name."""
    return [replace(message, role="tool", text=result) for result in tagged_results(message.text)] or [message]


def _functions(row: Row, tool_names: Mapping[str, str]) -> Iterator[dict[str, Any]]:
    """Yield the schemas of a `tools` column without their wrapping. Anthropic's have an `input_schema`."""
    tools = row.nested("tools") or []
    for tool in map(unpack, tools if isinstance(tools, list) else [None]):
        function = (tool.get("function") or tool) if isinstance(tool, Mapping) else None
        if not (isinstance(function, Mapping) and isinstance(function.get("name"), str)):
            raise InputError(f"{row.where}: `tools` should be a list of schemas, each with a name")
        yield {
            "name": tool_names.get(function["name"], function["name"]),
            "description": function.get("description"),
            "parameters": function.get("parameters") or function.get("input_schema"),
        }
