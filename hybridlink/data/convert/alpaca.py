"""This converter reads Alpaca's `instruction`, `input` and `output`, and LLaMA-Factory's `history` of earlier turns."""

from collections.abc import Mapping

from hybridlink.data.conversion import Record
from hybridlink.data.convert.chats import from_messages
from hybridlink.data.convert.inline import read_reply
from hybridlink.data.convert.message import Message
from hybridlink.data.convert.solution import final_answer, from_solution, solution_text
from hybridlink.data.io.rows import Row
from hybridlink.data.problems import parse_question
from hybridlink.errors import InputError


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
