"""Messages become a trajectory's turns and rounds. All reasoning becomes latent, and results stay as recorded."""

import re
from collections.abc import Iterator, Mapping
from typing import Literal

from hybridlink import markup
from hybridlink.data.conversion import Unusable
from hybridlink.data.convert.message import Call, Message, Role
from hybridlink.data.convert.toolace import one_result_each
from hybridlink.data.trajectories import ChatRound, ChatTurn, Round, ToolCall, Turn
from hybridlink.markup import END_LATENT, END_THINK, LATENT, THINK


def turns_of(messages: list[Message], tool_names: Mapping[str, str]) -> Iterator[Turn]:
    """Yield turns in the paper's format. This empties `messages`, which holds no system message."""
    if not messages or messages[0].role != "user":
        raise Unusable("the user does not speak first (--format chat allows that)")
    while messages:
        question = "\n\n".join(message.text.strip() for message in _take(messages, "user")).strip()
        rounds: list[Round] = []
        while replies := _take(messages, "assistant"):
            reasoning = "\n".join(reply.reasoning for reply in replies if reply.reasoning).strip()
            text = "\n".join(reply.text for reply in replies if reply.text).strip()
            calls, results = [call for reply in replies for call in reply.calls], _take(messages, "tool")
            weight = _weight(replies)
            if not (calls or results):
                rounds.append(Round(assistant=_final_reply(reasoning, text, first=not rounds), weight=weight))
            opening = _thought(reasoning, text, first=not rounds)
            for call, result in _paired(calls, one_result_each(calls, results)):
                written = _written(tool_names.get(call.name, call.name), call)
                rounds.append(Round(assistant=opening + written, tool_result=markup.wrap_result(result), weight=weight))
                opening = ""
        if not question or not rounds or rounds[-1].tool_result is not None:
            raise Unusable("a turn has no question or no final reply (--format chat allows that)")
        yield Turn(question=question, rounds=rounds)


def chat_turns(messages: list[Message], tool_names: Mapping[str, str]) -> list[ChatTurn]:
    """Return turns in the chat format, where all that was said to the user stays outside the think block.

    The user's last words are left out if nobody replied to them.
    """
    turns: list[ChatTurn] = []
    while messages:
        question = "\n\n".join(message.text.strip() for message in _take(messages, "user")).strip()
        rounds: list[ChatRound] = []
        while replies := _take(messages, "assistant"):
            rounds.append(_chat_round(replies, _take(messages, "tool"), tool_names, ends=not messages))
        if messages and not rounds:
            raise Unusable("tool calls and their results do not pair up")
        if rounds and rounds[-1].calls and any(message.role == "assistant" for message in messages):
            # The user spoke before the assistant had replied to the results.
            rounds.append(ChatRound(weight=rounds[-1].weight))
        if rounds and turns and not question:
            raise Unusable("a user's message is empty")
        turns += [ChatTurn(question=question, rounds=rounds)] if rounds else []
    if not any(step.assistant or step.calls for turn in turns for step in turn.rounds):
        raise Unusable("the assistant never replies")
    return turns


def _chat_round(replies: list[Message], results: list[Message], tool_names: Mapping[str, str], ends: bool) -> ChatRound:
    reasoning = "\n".join(reply.reasoning for reply in replies if reply.reasoning).strip()
    words = "\n\n".join(reply.text for reply in replies if reply.text).strip()
    words = re.sub(r"<(?=/?(?:think|latent)>)", "&lt;", re.sub(r"(?s)^<answer>(.*)</answer>$", r"\1", words)).strip()
    calls = [call for reply in replies for call in reply.calls]
    pairs = (
        [(call, None) for call in calls] if ends and not results else _paired(calls, one_result_each(calls, results))
    )
    made = [
        ToolCall(name=tool_names.get(call.name, call.name), arguments=call.arguments, result=result)
        for call, result in pairs
    ]
    text = f"{think_block(reasoning)}\n\n{words}" if reasoning else words
    return ChatRound(assistant=text, tool_calls=made or None, weight=_weight(replies))


def _weight(replies: list[Message]) -> Literal[0] | None:
    return None if all(reply.trained for reply in replies) else 0


def think_block(reasoning: str, aloud: str = "") -> str:
    reasoning = markup.escape_tags(re.sub(r"</?latent>", "", reasoning).strip())
    lines = [THINK, reasoning and f"{LATENT}{reasoning}{END_LATENT}", markup.escape_tags(aloud), END_THINK]
    return "\n".join(filter(None, lines))


def _take(messages: list[Message], role: Role) -> list[Message]:
    """Remove and return the leading messages of one role."""
    count = next((index for index, message in enumerate(messages) if message.role != role), len(messages))
    taken, messages[:count] = messages[:count], []
    return taken


def _paired(calls: list[Call], results: list[Message]) -> list[tuple[Call, str]]:
    """Pair calls with results by id where both sides have distinct ids, and otherwise in order."""
    by_id = {str(result.call_id): result.text for result in results if result.call_id is not None}
    ids = {str(call.id) for call in calls if call.id is not None}
    use_ids = len(by_id) == len(ids) == len(calls)
    if calls and not results:
        raise Unusable("a tool call has no result")
    if len(calls) != len(results) or (use_ids and ids != by_id.keys()):
        raise Unusable("tool calls and their results do not pair up")
    return [
        (call, by_id[str(call.id)] if use_ids else result.text) for call, result in zip(calls, results, strict=True)
    ]


def _thought(reasoning: str, remark: str, first: bool) -> str:
    """Write the think block before a call or an answer. Without marked reasoning, the remark is the reasoning."""
    if reasoning:
        return think_block(reasoning, remark)
    return think_block(remark) if remark or first else ""


def _final_reply(reasoning: str, text: str, first: bool) -> str:
    block = re.fullmatch(r"(.*)<answer>(.*)</answer>(.*)", text, re.DOTALL)
    remark, reply = (block[1], block[2] + block[3]) if block else ("", text)
    if not (reply := re.sub(r"</?answer>", "", reply).strip()):
        raise Unusable("a turn has no question or no final reply")
    return f"{_thought(reasoning, remark.strip(), first)}<answer>{markup.escape_tags(reply)}</answer>"


def _written(name: str, call: Call) -> str:
    if name not in markup.PLAIN_TOOLS:
        return markup.json_call(name, call.arguments)
    if not (written := markup.plain_call(name, call.arguments)):
        raise Unusable(f"a call of {name} is not one text without tags (--tool-names {name}=OTHER keeps it as JSON)")
    return written
