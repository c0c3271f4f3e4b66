"""A problem: a question and the answers that count as right."""

import datetime
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any

from hybridlink.data.io.cells import plain_answer
from hybridlink.data.io.rows import QUESTION_COLUMNS, Row, unpack
from hybridlink.errors import InputError

ANSWER_COLUMNS = (
    "answerkey",
    "answer_idx",
    "answer",
    "answers",
    "golden_answers",
    "ground_truth",
    "target",
    "solution",
)


@dataclass(frozen=True)
class Problem:
    id: str
    question: str
    answers: tuple[str, ...]

    def record(self) -> dict[str, Any]:
        answer = self.answers[0] if len(self.answers) == 1 else list(self.answers)
        return {"id": self.id, "question": self.question, "answer": answer}


def parse_problem(row: Row, index: int) -> Problem:
    row = _with_verl_fields(row)
    return Problem(parse_id(row, index), parse_question(row), parse_answers(row))


def parse_id(row: Row, index: int) -> str:
    identifier = row.first("id", "unique_id", "task_id", "_id")
    if isinstance(identifier, float):  # a table program made it one
        return repr(identifier).removesuffix(".0")
    return str(index if identifier is None else identifier).strip()


def parse_question(row: Row) -> str:
    question = row.require("question", *QUESTION_COLUMNS)
    if isinstance(messages := unpack(question), list) and all(isinstance(one, Mapping) for one in messages):
        asked = [message.get("content") for message in messages if message.get("role") == "user"]
        question = asked[0] if len(asked) == 1 else question  # a prompt in chat form
    if not isinstance(question, str):
        raise InputError(f"{row.where}: the question should be text, not {type(question).__name__}")
    if row.first("body") and not row.first("question_concat") and "question" not in row.mapped:
        question = f"{str(row.first('body')).strip()} {question.strip()}"
    return question.strip() + _options(row)


def parse_answers(row: Row) -> tuple[str, ...]:
    answer = row.require("answer", *ANSWER_COLUMNS)
    if row.decimal_mark and isinstance(answer, str):
        answer = plain_answer(answer, row)
    answers = _listed(answer) + _listed(row.first("answer_aliases") or [])
    if not answers:
        raise InputError(f"{row.where}: the list of answers is empty")
    return tuple(_answer_text(value, row) for value in answers)


def _listed(answer: Any) -> list[Any]:
    """Text counts as a list only if its items are in quotes, since `[1, 2]` may be an interval."""
    unpacked = unpack(answer)
    if isinstance(unpacked, Mapping) and isinstance(unpacked.get("text"), list):  # SQuAD's layout
        return unpacked["text"]
    if isinstance(unpacked, list) and (unpacked is answer or all(isinstance(one, str) for one in unpacked)):
        return unpacked
    return [answer]


def _answer_text(value: Any, row: Row) -> str:
    if isinstance(value, float | Decimal) and math.isfinite(value):
        return format(Decimal(str(value)).normalize(), "f")
    if not isinstance(value, str | int | datetime.date) or not str(value).strip():
        raise InputError(f"{row.where}: an answer should be text or a number, not {str(value)[:40]!r}")
    return re.split(r"(?m)^#### ", str(value))[-1].strip()  # GSM8K's answers follow their solutions


def _options(row: Row) -> str:
    """The choices of a multiple-choice question, one to a line."""
    options = row.nested("choices", "options")
    if isinstance(options, list) and all(isinstance(one, Mapping) and {"label", "text"} <= {*one} for one in options):
        options = {one["label"]: one["text"] for one in options}
    elif isinstance(options, list):
        options = dict(zip("ABCDEFGHIJKLMNOPQRSTUVWXYZ", options, strict=False))
    elif isinstance(options, Mapping) and all(isinstance(options.get(key), list) for key in ("label", "text")):
        options = dict(zip(options["label"], options["text"], strict=False))
    elif options is None and row.first("a") is not None and row.first("b") is not None and _is_letter(row):
        options = {letter: row.first(letter.lower()) for letter in "ABCDEFGHIJ"}
    if isinstance(options, Mapping):
        return "".join(f"\n{label}. {text}" for label, text in options.items() if text is not None)
    return "" if options is None else f"\n{str(options).strip()}"


def _is_letter(row: Row) -> bool:
    """Whether the answer names one of the columns A, B, C and so on."""
    return bool(re.fullmatch("[A-Ja-j]", str(row.first(*ANSWER_COLUMNS)).strip()))


def _with_verl_fields(row: Row) -> Row:
    """verl's parquet files keep the answer, and often the question, one level down."""
    reward, extra = row.nested("reward_model"), row.nested("extra_info")
    if not isinstance(reward, Mapping):
        return row
    extra = extra if isinstance(extra, Mapping) else {}
    truth = reward.get("ground_truth")
    inner = {"question": extra.get("question"), "answer": truth.get("target") if isinstance(truth, Mapping) else truth}
    inner["id"] = extra.get("index") if row.first("id") is None else None
    chosen = {name: value for name, value in inner.items() if value is not None and name not in row.mapped}
    return replace(row, values=row.values | chosen, mapped=row.mapped | {*chosen})
