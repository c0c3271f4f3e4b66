"""An arithmetic solution becomes a trajectory whose tool result comes from running the code."""

import ast
import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from hybridlink.data.conversion import Record
from hybridlink.data.trajectories import Round, Trajectory, Turn
from hybridlink.utils.threads import in_order
from tools.base import Tool, ToolUnavailable

_WORDS = {ast.Add: "plus", ast.Sub: "minus", ast.Mult: "times", ast.Div: "divided by"}
_NUMBER_AND_LABEL = re.compile(r"(?<![\d.])(\d+(?:\.\d+)?)((?: [A-Za-z]+){0,2})")
_NOT_A_LABEL = re.compile(
    r" (?:a|an|and|are|as|at|but|by|each|every|for|from|he|how|if|in|into|is|of|on|per|she|than|that|the|they|to|was"
    r"|were|which|with)\b.*",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Solution:
    id: str
    question: str
    reasoning: str  # This text goes into the latent span.
    code: str
    answer: str


def spell_out(expression: str, question: str) -> str:
    """Spell `9 - 2` as `9 red pens minus 2 red pens`, giving each number the words that follow it in the question.

    It raises ValueError for anything but numbers, brackets and + - * /.
    """
    labels: dict[float, str] = {}
    for number, label in _NUMBER_AND_LABEL.findall(question):
        labels.setdefault(float(number), _NOT_A_LABEL.sub("", label))

    def words(node: ast.expr) -> str:
        if isinstance(node, ast.BinOp) and type(node.op) in _WORDS:
            right = f"({words(node.right)})" if isinstance(node.right, ast.BinOp) else words(node.right)
            pause = "," if isinstance(node.left, ast.BinOp) else ""
            return f"{words(node.left)}{pause} {_WORDS[type(node.op)]} {right}"
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
            return f"-{words(node.operand)}"
        if isinstance(node, ast.Constant) and isinstance(node.value, int | float):
            return f"{node.value}{labels.get(node.value, '')}"
        raise ValueError(f"not plain arithmetic: {expression}")

    try:
        return words(ast.parse(expression.strip(), mode="eval").body)
    except SyntaxError:
        raise ValueError(f"not plain arithmetic: {expression}") from None


def solution_from_expression(identifier: str, question: str, expression: str, answer: str) -> Solution:
    reasoning = spell_out(expression, question)
    return Solution(
        identifier, question, reasoning, ast.unparse(ast.parse(expression.strip())).replace(" ", ""), answer
    )


def run_solutions(solutions: Iterable[Solution], python: Tool) -> Iterator[Record | None]:
    return in_order(lambda solution: run_solution(solution, python), solutions)


def run_solution(solution: Solution, python: Tool) -> Record | None:
    """Return the solution's trajectory, or None if its code does not give the answer."""
    result = python(solution.code)
    if result.status == "failed":
        raise ToolUnavailable(f"the Python tool broke: {result.text}")
    try:
        # Data sets round their answers, to two decimals at the coarsest.
        if not math.isclose(float(result.text), float(solution.answer.replace(",", "")), abs_tol=0.005):
            return None
    except ValueError:
        return None
    answer = result.text.removesuffix(".0")
    call = f"<think>Plan:<latent> {solution.reasoning}</latent></think><python>{solution.code}</python>"
    rounds = [
        Round(assistant=call, tool_result=f"<result>{result.text}</result>"),
        Round(assistant=f"<answer>\\boxed{{{answer}}}</answer>"),
    ]
    trajectory = Trajectory(turns=[Turn(question=solution.question, rounds=rounds)])
    return {"id": solution.id, **trajectory.record(), "answer": answer}
