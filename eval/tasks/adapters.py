"""An adapter reads a benchmark's row where the usual columns do not suffice. It returns None to leave a row out."""

import random
import re
from dataclasses import dataclass, replace
from string import ascii_uppercase
from typing import Any

from hybridlink.data.io.rows import Row
from hybridlink.data.problems import Problem, parse_id, parse_problem
from hybridlink.errors import InputError
from rewards.scorers.programs import Tests

_WRITE_CODE = "Give the whole function in a ```python block."
# In EvalPlus's published tests, nothing passes HumanEval/32, and anything passes MBPP 737, 787 and 794.
_REPAIRS = {
    "assert _poly(*candidate(*inp), inp) <= 0.0001": (
        "out = candidate(*inp); assert abs(_poly(*inp, out)) <= 0.0001 or math.isclose(out, exp)"
    ),
    "exact_match = exp == (out is not None)\n": "exact_match = exp == (out is not None)\n    assert exact_match\n",
}


@dataclass(frozen=True)
class CodeProblem(Problem):
    """The answer of a coding problem is its reference solution."""

    tests: Tests


def math(row: Row, index: int) -> Problem:
    return parse_problem(row, index, "math")


def choice(row: Row, index: int) -> Problem:
    return parse_problem(row, index, "choice")


def arc(row: Row, index: int) -> Problem:
    """A few rows number their options."""
    options, key = row.nested("choices"), str(row.first("answerkey"))
    if isinstance(options, dict) and key in (labels := [*map(str, options.get("label", ()))]):
        row = _with(row, choices=options.get("text"), answerkey=ascii_uppercase[labels.index(key)])
    return choice(row, index)


def medqa(row: Row, index: int) -> Problem:
    """Without `answer_idx` the answer is an option's text. LatentMAS's copy also has the options in the question."""
    options = row.nested("options")
    if not row.first("answer_idx") and isinstance(options, list):
        texts = [re.sub(r"^[A-J]\. ", "", str(option)).strip() for option in options]
        answer = _text(row, "answer").strip()
        if answer not in texts:
            raise InputError(f"{row.where}: the answer {answer[:40]!r} is not among the options")
        question = _text(row, "question").partition(f"\n{options[0]}")[0]
        row = _with(row, question=question, options=texts, answer_idx=ascii_uppercase[texts.index(answer)])
    return choice(row, index)


def gpqa(row: Row, index: int) -> Problem:
    """The makers' rows name the right answer first. The question seeds the order, so it is the same in every run."""
    if "correct_answer" not in row.values:
        return choice(row, index)
    columns = ["correct_answer", *(f"incorrect_answer_{number}" for number in (1, 2, 3))]
    question = _text(row, "question")
    random.Random(question.strip()).shuffle(columns)
    values = {"id": row.first("record_id"), "question": question}
    values["options"] = [_text(row, column).strip() for column in columns]
    return choice(Row(values | {"answer": ascii_uppercase[columns.index("correct_answer")]}, row.where), index)


def gaia(row: Row, index: int) -> Problem | None:
    if row.first("file_name"):
        return None
    answer = row.require("answer", "final_answer", "answer")
    if answer == "?":
        raise InputError(f"{row.where}: GAIA's test split has no answers; use its validation split")
    return parse_problem(_with(row, answer=answer), index)


def hle(row: Row, index: int) -> Problem | None:
    return None if row.first("image") else parse_problem(row, index)


def deepsearchqa(row: Row, index: int) -> Problem:
    """Where no item meets a question's terms, the answer is the word None, which a CSV reader takes for a gap."""
    gap = row.first("answer") is None and row.first("answer_type")
    return parse_problem(_with(row, answer="None") if gap else row, index)


def prosqa(row: Row, index: int) -> Problem:
    """Both the whole answer, such as `Sally is a sterpus.`, and its last word count as right."""
    problem = parse_problem(row, index)
    return replace(problem, answers=(problem.answers[0], problem.answers[0].split()[-1].rstrip(".")))


def humaneval(row: Row, index: int) -> CodeProblem:
    prompt = _text(row, "prompt")
    tests = Tests(prompt, f"{_checks(row)}\n\ncheck({_text(row, 'entry_point')})")
    question = f"Complete this Python function.\n```python\n{prompt.strip()}\n```\n{_WRITE_CODE}"
    return CodeProblem(parse_id(row, index), question, (prompt + _text(row, "canonical_solution"),), tests)


def mbpp(row: Row, index: int) -> CodeProblem:
    """The tests that are shown give the function's name."""
    shown, imports = row.nested("test_list"), row.nested("test_imports") or []
    if not (isinstance(shown, list) and isinstance(imports, list)):
        raise InputError(f"{row.where}: test_list and test_imports should be lists")
    lines = [_text(row, "prompt").strip(), "It should pass these tests:", *map(str, shown[:3]), _WRITE_CODE]
    tests = Tests("", "\n".join([*map(str, imports), _checks(row)]))
    return CodeProblem(parse_id(row, index), "\n".join(lines), (_text(row, "code"),), tests)


def _checks(row: Row) -> str:
    checks = _text(row, "test")
    for fault, repair in _REPAIRS.items():
        checks = checks.replace(fault, repair)
    return checks


def _text(row: Row, column: str) -> str:
    return str(row.require(column, column))


def _with(row: Row, **values: Any) -> Row:
    return replace(row, values=row.values | values)
