"""These converters read a question with its written solution, and Alpaca's `instruction`, `input` and `output`.

A solution becomes one latent span before the boxed answer. Alpaca rows may have LLaMA-Factory's `history` of turns.
"""

import re
from collections.abc import Mapping

from hybridlink import markup
from hybridlink.data.conversion import Record, Unusable
from hybridlink.data.convert.chats import from_messages, gold_answers, record_of
from hybridlink.data.convert.inline import read_reply, with_think_tags
from hybridlink.data.convert.message import Message
from hybridlink.data.convert.rounds import think_block
from hybridlink.data.io.rows import Row
from hybridlink.data.problems import parse_question, parse_system
from hybridlink.data.trajectories import Round, Turn
from hybridlink.errors import InputError

SOLUTION_COLUMNS = ("solution", "rationale", "reasoning", "explanation", "response", "output", "completion")


def from_solution(row: Row, index: int, tool_names: Mapping[str, str]) -> Record:
    question, solution, instructions = parse_question(row), solution_text(row), [parse_system(row) or ""]
    replies = list(read_reply(solution))
    if any(reply.calls for reply in replies):
        messages = [Message("system", instructions[0]), Message("user", question), *replies]
        return from_messages(row, index, messages, tool_names)
    if not (answer := final_answer(row)):
        raise Unusable("no answer column, and no \\boxed{} in the solution")
    thought = think_block(re.sub(r"</?(?:think|answer)>", "", with_think_tags(solution)))
    reply = Round(assistant=f"{thought}<answer>\\boxed{{{markup.escape_tags(answer)}}}</answer>")
    record = record_of(row, index, [Turn(question=question, rounds=[reply])], instructions, tool_names)
    return record | {"answer": record.get("answer", answer)}


def final_answer(row: Row) -> str | None:
    gold = next(iter(gold_answers(row)), None)
    return gold or markup.last_boxed(solution_text(row))


def solution_text(row: Row) -> str:
    """A solution may be a list of steps, or a completion in chat form."""
    solution = row.require("solution", *SOLUTION_COLUMNS)
    steps = solution if isinstance(solution, list) else [solution]
    return "\n".join(str(step.get("content", step) if isinstance(step, Mapping) else step) for step in steps)


def from_alpaca(row: Row, index: int, tool_names: Mapping[str, str]) -> Record:
    if is_solution(row):
        return from_solution(row, index, tool_names)
    return from_messages(row, index, read_alpaca(row), tool_names)


def is_solution(row: Row) -> bool:
    """An output that leads to a final answer is a solution, and any other is a reply."""
    return not row.nested("history") and bool(final_answer(row))


def read_alpaca(row: Row) -> list[Message]:
    history = row.nested("history") or []
    if not (isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history)):
        raise InputError(f"{row.where}: `history` should be a list of [question, reply] pairs")
    messages = []
    for question, reply in [*history, (parse_question(row), solution_text(row))]:
        messages += [Message("user", str(question)), *read_reply(str(reply))]
    return messages
