"""A problem is a question, perhaps after earlier turns, with the answers that count as right."""

import contextlib
import datetime
import hashlib
import json
import math
import re
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from decimal import Decimal
from string import ascii_uppercase
from typing import Any

from hybridlink.data.io.cells import plain_answer
from hybridlink.data.io.rows import QUESTION_COLUMNS, Row, check_backslashes, notice, unpack
from hybridlink.episode import Episode
from hybridlink.errors import InputError
from hybridlink.model.messages import Message, read_messages, to_messages

ANSWER_COLUMNS = (
    "answerkey",
    "answer_idx",
    "answer",
    "answers",
    "golden_answers",
    "ground_truth",
    "target",
    "final_answer",
    "expected_answer",
    "solution",
)
SYSTEM_COLUMNS = ("system", "system_prompt")
_OPTION_LETTER = re.compile(
    r"(?i)\W*(?:(?:option|choice|boxed|text|textbf|mathrm|mathbf)\W+)*[A-J](?:\W.*)?", re.DOTALL
)
_TOTAL = re.compile(r"(?i)(?:(?:grand |sub-?)?totals?|sum|summe|gesamt):?")
# Chinese and Japanese keyboards type these digits.
_FULL_WIDTH_NUMBER = re.compile(r"[-\uff0d]?[\uff10-\uff19][\uff10-\uff19.,\uff0e\uff0c]*")
# In a task for an environment, an `instruction` is as often the simulated user's, which the agent must not see.
_TASK_COLUMNS = tuple(column for column in QUESTION_COLUMNS if column != "instruction")
_SYSTEM_ROLES = ("system", "developer")
_PROSE = re.compile(r"(?:\b[^\W\d_]+[,.:;]?\s+){12}")


@dataclass(frozen=True)
class Problem:
    id: str
    question: str  # It is empty if an environment asks it, or if the agent speaks first.
    answers: tuple[str, ...]  # There are none if an environment or a reward function does the scoring.
    system: str | None = field(default=None, kw_only=True)  # This is the row's own system message.
    history: tuple[Message, ...] = field(default=(), kw_only=True, hash=False)  # These turns precede the question.
    # Only users' code reads the row.
    row: dict[str, Any] = field(default_factory=dict, kw_only=True, hash=False, repr=False)

    def system_prompt(self, chosen: str | None) -> str | None:
        """As in SFT, a prompt that the user chose wins over the row's. None stands for the checkpoint's."""
        return self.system if chosen is None else chosen

    def prompt(self, opening: str = "") -> str | list[Message]:
        """As in TRL, the text of an environment's `reset` is added to the question, unless it only repeats it."""
        question = opening if opening.strip() == self.question.strip() else self.question + opening
        if question and not self.history:
            return question
        return [*self.history, *([{"role": "user", "content": question}] if question else [])]

    def record(self) -> dict[str, Any]:
        answer = self.answers[0] if len(self.answers) == 1 else list(self.answers)
        system = {} if self.system is None else {"system": self.system}
        record = {"id": self.id, **system, "question": self.question, "answer": answer}
        if self.history:
            record["history"] = json.loads(json.dumps(self.history, default=str))
        if self.row:
            content = json.dumps(sorted(self.row.items()), default=str)
            record["row_digest"] = hashlib.sha256(content.encode()).hexdigest()[:16]
        return record

    def record_with(self, episode: Episode) -> dict[str, Any]:
        """Return the record of this problem with its episode. A conversation's record has all its messages."""
        record = episode.record() | self.record()
        more = {"environment_reward": episode.reward, "environment_failure": episode.failure}
        messages = {"messages": to_messages(episode)} if self.history or self.row else {}
        return record | messages | {key: value for key, value in more.items() if value is not None}


def parse_problem(row: Row, index: int, scorer: str | None = None) -> Problem:
    row = _with_verl_fields(row)
    problem = _parse_prompt(row, index)
    return replace(problem, answers=parse_answers(row, scorer))


def parse_open_problem(row: Row, index: int, scorer: str | None = None, for_environment: bool = False) -> Problem:
    """Read a problem for users' code, which gets the whole row. An answer is optional, as is a task's question."""
    columns, row, answers = row.columns, _with_verl_fields(row), tuple[str, ...]()
    with contextlib.suppress(InputError):  # A column called `target` may hold anything.
        answers = parse_answers(row, scorer)
    problem = _parse_task(row, index) if for_environment else _parse_prompt(row, index)
    return replace(problem, answers=answers, row=columns)


def _parse_prompt(row: Row, index: int) -> Problem:
    given = _messages(row.first(*QUESTION_COLUMNS) or row.first("messages"))
    if (
        row.first(*QUESTION_COLUMNS) is not None
        and sum(message.get("role") not in _SYSTEM_ROLES for message in given) < 2
    ):
        return Problem(parse_id(row, index), parse_question(row), (), system=parse_system(row))
    if not given:
        row.require("question", *QUESTION_COLUMNS)
    problem = _parse_conversation(given, row, index)
    if not problem.question.strip():
        roles = ", ".join(str(message.get("role")) for message in given)
        raise InputError(f"{row.where}: a prompt ends with a user message, and this one has {roles}")
    return problem


def _parse_task(row: Row, index: int) -> Problem:
    """Read an environment's task. Its `prompt` is taken as it stands, as in TRL."""
    prompt = row.first("question") if "question" in row.mapped else row.first("prompt", "messages")
    if given := _messages(prompt):
        return _parse_conversation(given, row, index)
    if prompt is None and row.first(*_TASK_COLUMNS) is not None:
        return _parse_prompt(row, index)
    if not isinstance(prompt, str | None):
        raise InputError(f"{row.where}: the prompt should be text or messages, not {type(prompt).__name__}")
    return Problem(parse_id(row, index), prompt or "", (), system=parse_system(row))


def _parse_conversation(given: list[Mapping], row: Row, index: int) -> Problem:
    roles = [message.get("role") for message in given]
    if "user" in roles and roles[-1] == "assistant" and row.first(*QUESTION_COLUMNS) is None:
        if roles.count("user") > 1 and row.first(*ANSWER_COLUMNS) is not None:
            raise InputError(f"{row.where}: end the messages with the user message that the answer belongs to")
        given = given[: roles.index("user") + 1]  # This is a raw chat log, whose problem is its first request.
    try:
        turns = read_messages(given)
    except InputError as error:
        raise InputError(f"{row.where}: {error}") from None
    system = turns.pop(0)["content"] or None if turns[0]["role"] == "system" else parse_system(row)
    question = turns.pop()["content"] if turns and turns[-1]["role"] == "user" else ""
    return Problem(parse_id(row, index), question, (), system=system, history=tuple(turns))


def parse_id(row: Row, index: int) -> str:
    identifier = row.first("id", "unique_id", "task_id", "_id")
    if isinstance(identifier, float):  # A spreadsheet has made the id a float.
        return repr(identifier).removesuffix(".0")
    return str(index if identifier is None else identifier).strip()


def parse_question(row: Row) -> str:
    question = row.require("question", *QUESTION_COLUMNS)
    if messages := _messages(question):
        asked = [message for message in messages if message.get("role") not in _SYSTEM_ROLES]
        if [message.get("role") for message in asked] != ["user"]:
            roles = ", ".join(str(message.get("role")) for message in messages)
            raise InputError(f"{row.where}: a prompt holds one user message and perhaps a system message, not {roles}")
        question = asked[0].get("content")
    if not isinstance(question, str):
        raise InputError(f"{row.where}: the question should be text, not {type(question).__name__}")
    if row.decimal_mark and _TOTAL.fullmatch(question.strip()):
        raise InputError(f"{row.where}: {question.strip()!r} is a spreadsheet's sum, not a question; delete the row")
    if row.first("body") and not row.first("question_concat") and "question" not in row.mapped:
        question = f"{str(row.first('body')).strip()} {question.strip()}"
    # Alpaca and Dolly keep a part of the question in a second column.
    if question == row.first("instruction") and (given := row.first("input", "context")) is not None:
        question = f"{question.strip()}\n\n{given}"
    return question.strip() + _options(row)


def parse_answers(row: Row, scorer: str | None = None) -> tuple[str, ...]:
    """With a `scorer`, a gold answer that it could never give a point for is refused."""
    answer = row.require("answer", *ANSWER_COLUMNS)
    if row.decimal_mark and isinstance(answer, str):
        answer = plain_answer(answer, row)
        if _TOTAL.fullmatch(str(next(iter(row.values.values()))).strip()) or answer in ("-", "–", "—"):
            notice(row.where, "this looks like a spreadsheet's row of sums or of units; if it is one, delete it")
    listed = _listed(_lettered(answer, row)) + _listed(row.first("answer_aliases") or [])
    if not (answers := tuple(_answer_text(value, row) for value in listed)):
        raise InputError(f"{row.where}: the list of answers is empty")
    if scorer == "choice" and (odd := [text for text in answers if not _OPTION_LETTER.fullmatch(text)]):
        raise InputError(f"{row.where}: the answer to a choice should be a letter, not {odd[0][:40]!r}")
    if scorer == "math" and all("\\boxed" not in text and _PROSE.search(text) for text in answers):
        raise InputError(
            f"{row.where}: the answer {answers[0][:40]!r}... is prose without a \\boxed{{}}, which the math scorer "
            "cannot score; map the column of the final answer, or choose another scorer"
        )
    return answers


def parse_system(row: Row) -> str | None:
    messages = _messages(row.first(*QUESTION_COLUMNS)) or _messages(row.first("prompt"))
    texts = [message.get("content") for message in messages if message.get("role") in _SYSTEM_ROLES]
    texts = [text for text in texts or [row.first(*SYSTEM_COLUMNS)] if text]
    if not all(isinstance(text, str) for text in texts):
        raise InputError(f"{row.where}: the system message should be text")
    return "\n\n".join(map(str, texts)) or None


def _messages(prompt: Any) -> list[Mapping]:
    """Return the messages of a prompt in chat form, or an empty list for any other prompt."""
    messages = unpack(prompt)
    return messages if isinstance(messages, list) and all(isinstance(message, Mapping) for message in messages) else []


def _lettered(answer: Any, row: Row) -> Any:
    """Return the option's letter if the answer is an index into the options, counted from 0 as in MMLU."""
    options = row.nested("choices", "options")
    if not (isinstance(options, list) and re.fullmatch(r"\d{1,2}(?:\.0)?", str(answer).strip())):
        return answer
    if any(isinstance(option, Mapping) for option in options):  # Such options have labels of their own.
        return answer
    index = int(float(answer))
    named = [place for place, option in enumerate(options) if str(option).strip() == str(index)]
    if named and (index >= len(options) or (not row.decimal_mark and type(answer) is type(options[named[0]]))):
        return answer  # The answer is the option itself.
    # A table's cells have no types that could tell an option from an index.
    if named and row.decimal_mark and index not in named:
        raise InputError(f"{row.where}: the answer {index} may be an option or an option's index; give its letter")
    if index >= min(len(options), len(ascii_uppercase)):
        raise InputError(f"{row.where}: the answer {index} is no index of {len(options)} options, counted from 0")
    notice(row.where, "an answer that is a number is taken as its option's index, so 0 is A and 1 is B")
    return ascii_uppercase[index]


def _listed(answer: Any) -> list[Any]:
    """Text counts as a list only if its items are in quotes, since `[1, 2]` may be an interval."""
    unpacked = unpack(answer)
    if isinstance(unpacked, Mapping) and isinstance(unpacked.get("text"), list):  # SQuAD lists its answers like this.
        return unpacked["text"]
    if isinstance(unpacked, list) and (unpacked is answer or all(isinstance(item, str) for item in unpacked)):
        return unpacked
    return [answer]


def _answer_text(value: Any, row: Row) -> str:
    if isinstance(value, float | Decimal) and math.isfinite(value):
        return format(Decimal(str(value)).normalize(), "f")
    if not isinstance(value, str | int | datetime.date) or not str(value).strip():
        raise InputError(f"{row.where}: an answer should be text or a number, not {str(value)[:40]!r}")
    if _FULL_WIDTH_NUMBER.fullmatch(str(value).strip()):
        value = unicodedata.normalize("NFKC", str(value))
    check_backslashes(str(value), row.where)  # A list in a table's cell is parsed only now.
    if re.search(r"[\b\f][a-z]", str(value)):
        raise InputError(f"{row.where}: the answer {value!r:.40} has a control character; in JSON, double each \\")
    return re.split(r"(?m)^#### ", str(value))[-1].strip()  # GSM8K's answers follow their solutions.


def _options(row: Row) -> str:
    """Write the options of a multiple-choice question, one to a line."""
    options = row.nested("choices", "options")
    if isinstance(options, list) and all(
        isinstance(option, Mapping) and {"label", "text"} <= {*option} for option in options
    ):
        options = {str(option["label"]): option["text"] for option in options}
    elif isinstance(options, list):
        options = dict(zip(ascii_uppercase, options, strict=False))
    elif isinstance(options, Mapping) and all(isinstance(options.get(key), list) for key in ("label", "text")):
        options = dict(zip(map(str, options["label"]), options["text"], strict=False))
    elif options is None:
        options = _option_columns(row)
    if isinstance(options, Mapping):
        return "".join(f"\n{label}. {text}" for label, text in options.items() if text is not None)
    return f"\n{str(options).strip()}"


def _option_columns(row: Row) -> dict[str, Any]:
    """Columns A, B, C and so on are options if the answer is such a letter."""
    right = re.fullmatch(r"\W*([A-Ja-j])\W*", str(row.first(*ANSWER_COLUMNS)))
    if not (right and {"a", "b"} <= row.values.keys()):
        return {}
    options = {letter: row.first(letter.lower()) for letter in "ABCDEFGHIJ"}
    if options[right[1].upper()] is None and any(options.values()):
        raise InputError(f"{row.where}: the answer is {right[1]}, but that option is empty")
    return options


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
