"""A GSM8K solution's calculator notes as a program over the numbers of its question, and new numbers for it.

A number that is left as it was can never make a problem wrong. So only those whose every use is certain become slots,
and a solution that has any number which nothing explains is left out: it hides a step.
"""

import ast
import math
import operator
import random
import re
from collections import Counter
from dataclasses import dataclass
from typing import Any

_NOTE = re.compile(r"<<([^<>=]*)=([^<>]*)>>")
_OPERAND = re.compile(r"\d*\.?\d+")
_NUMBER = re.compile(r"(?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d+)?|\.\d+")
_BOUND_BEFORE = re.compile(r"(?:[A-Za-z/:-]|\d )$")  # as in 2/3, 3:30, 5-10 and 1 1/2
_BOUND_AFTER = re.compile(r"(?i)/\d|:\d|-\d| \d|st\b|nd\b|rd\b|th\b| ?%| percent| ?[ap]\.?m\b| o'clock")
_OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}
_COUNTING = ["one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven", "twelve"]
# Constants that a word of the question accounts for.
_IMPLIED: dict[str, tuple[float, ...]] = {rf"\b{word}\b": (value,) for value, word in enumerate(_COUNTING, 1)} | {
    "twice|doubl|pair|both|couple|round.trip|and back": (2,),
    "half|halve": (2, 0.5),
    "thrice|tripl|third": (3,),
    "quarter|fourth|quadrupl": (4, 0.25),
    "fifth": (5,),
    "dozen|month|inch": (12,),
    "%|percent|cent|hundred": (100, 0.01),
    "minute|second": (60,),
    "week": (7,),
    r"(?s)hour.*day|day.*hour": (24,),
    r"(?s)week.*year|year.*week": (52,),
    r"(?s)day.*year|year.*day": (365,),
}
_TRIES = 100


@dataclass(frozen=True)
class Template:
    id: str
    question: str  # with {n0}, {n1}, ... for its slots
    steps: tuple[str, ...]  # expressions over those and the earlier results {r0}, {r1}, ...
    numbers: tuple[str, ...]  # the slots' original values
    whole: tuple[bool, ...]  # of each result

    def fill(self, numbers: list[str], largest: float = math.inf) -> dict[str, Any] | None:
        """None unless every result is positive, at most `largest`, whole where it was, and else in hundredths."""
        values, steps = {f"n{index}": number for index, number in enumerate(numbers)}, []
        for index, (step, whole) in enumerate(zip(self.steps, self.whole, strict=True)):
            result = calculate(expression := step.format_map(values))
            if not (0 < result <= largest and math.isclose(result, round(result, 0 if whole else 2))):
                return None
            values[f"r{index}"] = _written(result)
            steps.append(f"{expression}={_written(result)}")
        question = self.question.format_map(values)
        return {"question": question, "steps": steps, "answer": _written(result), "template": self.id}

    def draw(self, rng: random.Random, largest: float = math.inf) -> dict[str, Any] | None:
        """Each slot gets from a third to twice its value, with as many decimals. None if no try gave good results."""
        for _ in range(_TRIES):
            if problem := self.fill([_near(number, rng, largest) for number in self.numbers], largest):
                return problem
        return None


def calculate(expression: str) -> float:
    """NaN for anything but a valid expression of numbers, brackets and + - * /."""

    def value(node: Any) -> float:
        if isinstance(node, ast.BinOp):
            return _OPERATORS[type(node.op)](value(node.left), value(node.right))
        return float(node.value)

    try:
        return value(ast.parse(expression, mode="eval").body)
    except (SyntaxError, KeyError, AttributeError, TypeError, ValueError, ArithmeticError):
        return math.nan


def template_of(identifier: str, question: str, solution: str) -> Template | None:
    notes = [(expression.replace(" ", ""), calculate(result.strip())) for expression, result in _NOTE.findall(solution)]
    notes = [note for note in notes if not _OPERAND.fullmatch(note[0])]  # such as <<5=5>>
    results = [result for _, result in notes]
    answer = calculate(solution.rpartition("####")[2].strip().replace(",", ""))
    if len(notes) < 2 or results[-1] != answer or not all(math.isclose(calculate(one), own) for one, own in notes):
        return None
    stated = [(match, float(match[0].replace(",", ""))) for match in _NUMBER.finditer(question)]
    fixed = _fixed_values(question, stated)
    slots = [(match, value) for match, value in stated if value not in fixed]
    used: set[str] = set()
    steps = []
    for index, (expression, _) in enumerate(notes):
        names = {}
        for operand in _OPERAND.findall(expression):
            meanings = [f"{{r{at}}}" for at, result in enumerate(results[:index]) if result == float(operand)]
            meanings += [f"{{n{at}}}" for at, (_, value) in enumerate(slots) if value == float(operand)]
            meanings += [operand] * (float(operand) in fixed)
            if len(meanings) != 1:
                return None
            names[operand] = meanings[0]
        used |= {*names.values()}
        steps.append(_OPERAND.sub(lambda match, names=names: names[match[0]], expression))  # type: ignore[misc]
    # A number or a result that no note uses may have gone into a step without a note.
    needed = {*(f"{{n{at}}}" for at in range(len(slots))), *(f"{{r{at}}}" for at in range(len(steps) - 1))}
    if not slots or not needed <= used:
        return None
    text = question
    for at, (match, _) in reversed([*enumerate(slots)]):
        text = f"{text[: match.start()]}\0n{at}\1{text[match.end() :]}"
    text = text.replace("{", "{{").replace("}", "}}").replace("\0", "{").replace("\1", "}")
    numbers = tuple(match[0].replace(",", "") for match, _ in slots)
    return Template(identifier, text, tuple(steps), numbers, tuple(result.is_integer() for result in results))


def _fixed_values(question: str, stated: list[tuple[re.Match[str], float]]) -> set[float]:
    """Those that stay: implied by a word, stated twice, or part of a fraction, a time, a rank or a percentage."""
    fixed = {0.0, 1.0, *(value for cue, own in _IMPLIED.items() if re.search(cue, question.lower()) for value in own)}
    fixed |= {value for value, count in Counter(value for _, value in stated).items() if count > 1}
    for match, value in stated:
        if _BOUND_BEFORE.search(question[: match.start()]) or _BOUND_AFTER.match(question, match.end()):
            fixed |= {value, round(value / 100, 6)}
    return fixed


def _near(number: str, rng: random.Random, largest: float) -> str:
    """A whole number stays above 1, so that the plural after it stays right."""
    decimals = len(number.partition(".")[2])
    scale = 10**decimals
    high = int(min(2 * float(number), largest) * scale)
    return f"{rng.randint(max(2, high // 6), max(3, high)) / scale:.{decimals}f}"


def _written(value: float) -> str:
    return f"{value:.2f}".rstrip("0").removesuffix(".")
