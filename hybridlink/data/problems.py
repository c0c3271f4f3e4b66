"""A problem: a question and the answers that count as right."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from hybridlink.data.rows import QUESTION_COLUMNS, Row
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
    return str(index if identifier is None else identifier).strip()


def parse_question(row: Row) -> str:
    question = row.require("question", *QUESTION_COLUMNS)
    if not isinstance(question, str):
        raise InputError(f"{row.where}: the question should be text, not {type(question).__name__}")
    if row.first("body") and not row.first("question_concat"):
        question = f"{str(row.first('body')).strip()} {question.strip()}"
    return question.strip() + _options(row)


def parse_answers(row: Row) -> tuple[str, ...]:
    answer = row.require("answer", *ANSWER_COLUMNS)
    answers = [*(answer if isinstance(answer, list) else [answer]), *(row.first("answer_aliases") or [])]
    return tuple(_answer_text(value, row) for value in answers)


def _answer_text(value: Any, row: Row) -> str:
    if isinstance(value, float) and math.isfinite(value):
        return format(Decimal(repr(value)).normalize(), "f")
    if not isinstance(value, str | int) or not str(value).strip():
        raise InputError(f"{row.where}: an answer should be text or a number, not {str(value)[:40]!r}")
    return re.split(r"(?m)^#### ", str(value))[-1].strip()  # GSM8K's answers follow their solutions


def _options(row: Row) -> str:
    """The choices of a multiple-choice question, one to a line."""
    options = row.first("choices", "options")
    if isinstance(options, list):
        options = dict(zip("ABCDEFGHIJKLMNOPQRSTUVWXYZ", options, strict=False))
    elif isinstance(options, Mapping) and {"label", "text"} <= options.keys():
        options = dict(zip(options["label"], options["text"], strict=False))
    return "".join(f"\n{label}. {text}" for label, text in options.items()) if isinstance(options, Mapping) else ""


def _with_verl_fields(row: Row) -> Row:
    """verl's parquet files keep the question and the answer one level down."""
    reward, extra = row.values.get("reward_model"), row.values.get("extra_info")
    if not (isinstance(reward, Mapping) and isinstance(extra, Mapping)):
        return row
    truth = reward.get("ground_truth")
    truth = truth.get("target") if isinstance(truth, Mapping) else truth
    return Row({"question": extra.get("question"), "answer": truth, "id": extra.get("index")}, row.where)
