"""Text traces as trajectories: OpenAI's `messages`, ShareGPT's `conversations`, and a question with its solution.

All reasoning becomes latent. Tool results are the recorded ones.
"""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from hybridlink import markup
from hybridlink.data.conversion import Record, Unusable
from hybridlink.data.io.rows import Row, unpack
from hybridlink.data.problems import ANSWER_COLUMNS, parse_answers, parse_id, parse_question
from hybridlink.data.trajectories import Round, Trajectory, Turn
from hybridlink.errors import InputError, suggest
from hybridlink.markup import END_LATENT, END_THINK, LATENT, THINK

MESSAGE_COLUMNS = ("messages", "conversations", "conversation")
SOLUTION_COLUMNS = ("solution", "rationale", "reasoning", "explanation", "response", "output", "completion")
_GOLD_COLUMNS = [column for column in ANSWER_COLUMNS if column != "solution"]
_ROLES = {"system": "system", "developer": "system", "user": "user", "human": "user"}
_ROLES |= dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "function_call"), "assistant")
_ROLES |= dict.fromkeys(("tool", "function", "observation", "function_response"), "tool")


@dataclass(frozen=True)
class _Call:
    id: Any
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class _Message:
    role: str
    text: str
    reasoning: str = ""
    calls: list[_Call] = field(default_factory=list)
    answers: Any = None  # the id of a call


def from_chat(row: Row, index: int, tool_names: Mapping[str, str]) -> Record:
    entries = unpack(row.require("messages", *MESSAGE_COLUMNS))
    if not isinstance(entries, list):
        raise InputError(f"{row.where}: the messages should be a list")
    messages = [
        message for number, entry in enumerate(entries, 1) for message in _read(entry, f"{row.where}, message {number}")
    ]
    instructions = [row.first("system"), *(message.text for message in messages if message.role == "system")]
    turns = list(_turns([message for message in messages if message.role != "system"], tool_names))
    system = "\n\n".join(str(text).strip() for text in instructions if text)
    trajectory = Trajectory(turns=turns)
    tools = {step.call.tool: f"calls {step.call.tool}" for step in trajectory.rounds() if step.call}
    if (described := _described_tools(row, tool_names)) or system:
        format_rules = markup.default_system_prompt((tools | described).items(), latent=True)
        trajectory = Trajectory(system=f"{system}\n\n{format_rules}".strip(), turns=turns)
    record = {"id": parse_id(row, index), **trajectory.record()}
    if len(turns) == 1 and row.first(*_GOLD_COLUMNS) is not None:
        answers = parse_answers(row)
        record["answer"] = answers[0] if len(answers) == 1 else list(answers)
    return record


def from_solution(row: Row, index: int) -> Record:
    question = parse_question(row)
    solution = re.sub(r"</?think>", "", str(row.require("solution", *SOLUTION_COLUMNS)))
    answers = parse_answers(row) if row.first(*_GOLD_COLUMNS) is not None else (markup.last_boxed(solution) or "",)
    if not answers[0]:
        raise Unusable("no answer column, and no \\boxed{} in the solution")
    reply = f"{_think(solution)}<answer>\\boxed{{{markup.escape_tags(answers[0])}}}</answer>"
    trajectory = Trajectory(turns=[Turn(question=question, rounds=[Round(assistant=reply)])])
    answer = answers[0] if len(answers) == 1 else list(answers)
    return {"id": parse_id(row, index), **trajectory.record(), "answer": answer}


def _read(entry: Any, where: str) -> list[_Message]:
    if not isinstance(entry, Mapping):
        raise InputError(f"{where}: expected an object with `role` and `content`, or `from` and `value`")
    speaker = str(entry.get("role") or entry.get("from")).strip().lower()
    if speaker not in _ROLES:
        raise InputError(f"{where}: unknown role {speaker!r}; {suggest(speaker, _ROLES)}")
    role, text = _ROLES[speaker], _text(entry.get("value") if entry.get("content") is None else entry["content"])
    if role == "tool" or text.lstrip().startswith("<tool_response>"):
        results = re.findall(r"<tool_response>\s*(.*?)\s*</tool_response>", text, re.DOTALL) or [text]
        return [_Message("tool", result, answers=entry.get("tool_call_id")) for result in results]
    if role != "assistant":
        return [_Message(role, text.strip())]
    reasoning = _text(entry.get("reasoning_content") or entry.get("reasoning") or entry.get("thinking"))
    if END_THINK in text:
        inline, _, text = text.rpartition(END_THINK)
        reasoning += "\n" + re.sub(r"</?think>", "", inline)
    elif THINK in text:
        raise Unusable("a think block is never closed")
    text, *tagged = re.split(r"<tool_call>", text)
    calls = [entry.get("tool_calls"), entry.get("function_call"), *(part.split("</tool_call>")[0] for part in tagged)]
    if speaker == "function_call" and not tagged:
        calls, text = [text], ""
    return [_Message(role, text.strip(), reasoning.strip(), [call for one in calls if one for call in _calls(one)])]


def _text(content: Any) -> str:
    """Content is text, or a list of parts. A tool's may be any JSON value."""
    if isinstance(content, list) and content and all(isinstance(part, Mapping) and "type" in part for part in content):
        if all(part["type"] in ("text", "input_text", "output_text") for part in content):
            return "\n".join(str(part.get("text") or "") for part in content)
        raise Unusable("a message has a part that is not text")
    return content if isinstance(content, str) else "" if content is None else _json(content)


def _calls(value: Any) -> Iterator[_Call]:
    value = unpack(value)
    for call in value if isinstance(value, list) else [value]:
        function = (call.get("function") or call) if isinstance(call, Mapping) else None
        if not (isinstance(function, Mapping) and isinstance(function.get("name"), str)):
            raise Unusable("a tool call is not a JSON object with a name")
        if not isinstance(arguments := unpack(function.get("arguments") or {}), dict):
            raise Unusable("a tool call's arguments are not a JSON object")
        yield _Call(call.get("id"), function["name"], arguments)


def _turns(messages: list[_Message], tool_names: Mapping[str, str]) -> Iterator[Turn]:
    if not messages or messages[0].role != "user":
        raise Unusable("the user does not speak first")
    while messages:
        question = "\n\n".join(message.text for message in _take(messages, "user")).strip()
        rounds: list[Round] = []
        while replies := _take(messages, "assistant"):
            reasoning = "\n".join(reply.reasoning for reply in replies).strip()
            text = "\n".join(reply.text for reply in replies).strip()
            calls, results = [call for reply in replies for call in reply.calls], _take(messages, "tool")
            if not (calls or results):
                rounds.append(_last_round(reasoning, text, first=not rounds))
            opening = _think(reasoning, text) if reasoning else _think(text) if text or not rounds else ""
            for call, result in _paired(calls, results):
                written = _written(tool_names.get(call.name, call.name), call.arguments)
                rounds.append(Round(assistant=opening + written, tool_result=markup.wrap_result(result)))
                opening = ""
        if not question or not rounds or rounds[-1].tool_result is not None:
            raise Unusable("a turn has no question or no final reply")
        yield Turn(question=question, rounds=rounds)


def _take(messages: list[_Message], role: str) -> list[_Message]:
    """Remove and return the leading messages of one role."""
    count = next((index for index, message in enumerate(messages) if message.role != role), len(messages))
    taken, messages[:count] = messages[:count], []
    return taken


def _paired(calls: list[_Call], results: list[_Message]) -> list[tuple[_Call, str]]:
    """By id where both sides have distinct ones, and otherwise in order."""
    by_id = {str(result.answers): result.text for result in results if result.answers is not None}
    ids = {str(call.id) for call in calls if call.id is not None}
    use_ids = len(by_id) == len(ids) == len(calls)
    if len(calls) != len(results) or (use_ids and ids != by_id.keys()):
        raise Unusable("tool calls and their results do not pair up")
    return [(call, by_id[str(call.id)] if use_ids else one.text) for call, one in zip(calls, results, strict=True)]


def _last_round(reasoning: str, text: str, first: bool) -> Round:
    if not (text := re.sub(r"</?answer>", "", text).strip()):
        raise Unusable("a turn has no question or no final reply")
    thought = _think(reasoning) if reasoning or first else ""
    return Round(assistant=f"{thought}<answer>{markup.escape_tags(text)}</answer>")


def _think(reasoning: str, aloud: str = "") -> str:
    reasoning = markup.escape_tags(re.sub(r"</?latent>", "", reasoning).strip())
    lines = [THINK, reasoning and f"{LATENT}{reasoning}{END_LATENT}", markup.escape_tags(aloud), END_THINK]
    return "\n".join(filter(None, lines))


def _written(name: str, arguments: dict[str, Any]) -> str:
    if name not in markup.PLAIN_TOOLS:
        call = _json({"name": name, "arguments": arguments})
        # JSON's own escape hides a tag from the engine, and leaves the argument as it was.
        return "<tool>" + (call if markup.escape_tags(call) == call else call.replace("<", "\\u003c")) + "</tool>"
    values = [value for value in arguments.values() if value is not None]
    if len(values) != 1 or not isinstance(values[0], str) or markup.escape_tags(values[0]) != values[0]:
        raise Unusable(f"a call of {name} is not one text without tags (--tool-names {name}=OTHER keeps it as JSON)")
    return f"<{name}>{values[0]}</{name}>"


def _described_tools(row: Row, tool_names: Mapping[str, str]) -> dict[str, str]:
    """Descriptions from the schemas in a `tools` column."""
    described = {}
    for tool in row.nested("tools") or []:
        function = (tool.get("function") or tool) if isinstance(tool, Mapping) else None
        if not (isinstance(function, Mapping) and isinstance(function.get("name"), str)):
            raise InputError(f"{row.where}: `tools` should be a list of schemas, each with a name")
        name = tool_names.get(function["name"], function["name"])
        described[name] = str(function.get("description") or f"calls {name}").rstrip(". ")
        if name not in markup.PLAIN_TOOLS and function.get("parameters"):
            described[name] += f". Arguments: {_json(function['parameters'])}"
    return described


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
