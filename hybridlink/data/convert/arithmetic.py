"""MAWPS and GSM8K rows become trajectories that do their calculation in Python."""

import re

from hybridlink.data.conversion import Record, Unusable
from hybridlink.data.io.rows import Row
from hybridlink.data.problems import parse_problem
from hybridlink.data.worked import Solution, run_solution, solution_from_expression
from hybridlink.errors import InputError
from tools.base import Tool

_CALCULATION = re.compile(r"<<([-+*/(). \d]+)=([^<>]*)>>")
_NUMBER = re.compile(r"\d*\.?\d+")


def from_mawps(row: Row, index: int, python: Tool) -> Record:
    """Convert a MAWPS row. Its numbers may be `number0` or `N_00` placeholders, and its equation prefix or infix."""
    problem = parse_problem(row, index)
    numbers = [number.removesuffix(".0") for number in str(row.first("numbers") or "").split()]

    def fill(text: str) -> str:
        try:
            return re.sub(r"\b(?:number|N_)(\d+)\b", lambda match: numbers[int(match[1])], text)
        except IndexError:
            raise InputError(f"{row.where}: a placeholder has no value in `Numbers`") from None

    equation = fill(str(row.require("equation", "equation_infix", "equation")))
    try:
        solution = solution_from_expression(
            problem.id, _detokenise(fill(problem.question)), _infix(equation), problem.answers[0]
        )
    except (ValueError, IndexError):
        raise Unusable("no calculation") from None
    return _checked(solution, python)


def _infix(equation: str) -> str:
    tokens = equation.split()
    if tokens[0] not in ("+", "-", "*", "/"):
        return equation
    stack: list[str] = []
    for token in reversed(tokens):
        stack.append(f"({stack.pop()} {token} {stack.pop()})" if token in ("+", "-", "*", "/") else token)
    return stack[0]


def _detokenise(text: str) -> str:
    """MAWPS has a space before each punctuation mark, which questions from people do not."""
    return re.sub(r" (?=[.,?!;:%](?!\d)|'s\b|n't\b)", "", text.replace(" ’ ", "'"))


def from_gsm8k(row: Row, index: int, python: Tool) -> Record:
    """The written solution becomes the thought, and its `<<48/2=24>>` notes become one program."""
    problem = parse_problem(row, index)
    worked = str(row.require("solution", "answer")).rpartition("####")[0]
    steps = _CALCULATION.findall(worked)
    if not steps:
        raise Unusable("no calculation")
    names: dict[str, str] = {}
    lines = []
    for number, (expression, value) in enumerate(steps):
        code = _NUMBER.sub(lambda match: names.get(match[0], match[0]), expression.replace(" ", ""))
        lines.append(code if number == len(steps) - 1 else f"x{number + 1}={code}")
        names[value.strip()] = f"x{number + 1}"
    reasoning = " ".join(re.sub(r"<<[^<>]*>>", "", worked).split())
    return _checked(Solution(problem.id, problem.question, reasoning, "\n".join(lines), problem.answers[0]), python)


def _checked(solution: Solution, python: Tool) -> Record:
    if not (record := run_solution(solution, python)):
        raise Unusable("the calculation does not give the answer")
    return record
