"""This module generates seeded word problems: change, combine, compare, equal groups, and two steps of those.

A question's hash decides its split, so no seed puts a test question into the training data.
"""

import hashlib
import operator
import random
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from hybridlink.data.worked import Solution, solution_from_expression

Split = Literal["train", "test"]

_PEOPLE = {
    "she": ["Ada", "Bianca", "Chloe", "Dara", "Elena", "Farah", "Grace", "Hana", "Iris", "Julia", "Leila", "Nora"],
    "he": ["Amir", "Ben", "Carlos", "Dev", "Eli", "Felix", "Hugo", "Ivan", "Jonas", "Kofi", "Liam", "Omar"],
}
_THINGS = ["apples", "beads", "buttons", "candles", "cards", "coins", "eggs", "lemons", "magnets", "muffins", "pencils"]
_THINGS += ["plums", "postcards", "ribbons", "shells", "stamps", "stickers", "tickets", "toy cars", "paper clips"]
_WORDS = {
    "box": ["bag", "basket", "carton", "crate", "jar", "packet", "tray"],
    "got": ["bought", "found", "collected", "received", "won"],
    "lost": ["lost", "sold", "gave away", "used", "donated"],
    "had": ["had", "started with", "owned"],
    "total": ["in all", "altogether", "in total"],
    "folk": ["students", "visitors", "runners", "guests", "players"],
    "place": ["hall", "park", "library", "garden", "gym"],
    "period": ["day", "week", "month"],
}
_COLOURS = ["red", "green", "blue", "yellow", "white", "small", "large"]


@dataclass(frozen=True)
class _Kind:
    """A kind has facts, and the questions that they allow, each with its calculation. `|` separates the facts."""

    facts: str
    questions: dict[str, str]


_KINDS = [
    # In change problems, the result, the change or the start is unknown.
    _Kind("{A} {had} {a} {x}.|{He} {got} {b} more {x}.", {"How many {x} does {he} have now?": "a+b"}),
    _Kind("{A} {had} {a} {x}.|{He} {lost} {b} of them.", {"How many {x} does {he} have left?": "a-b"}),
    _Kind("{A} {had} {a} {x}.|{He} {lost} some.|Now {he} has {b} {x}.", {"How many {x} are gone?": "a-b"}),
    _Kind(
        "{A} {had} {a} {x}.|{B} gave {him} some more.|Now {he} has {b} {x}.",
        {"How many {x} did {B} give {him}?": "b-a"},
    ),
    _Kind(
        "{A} had some {x}.|After {he} {lost} {a} {x}, {he} had {b} left.",
        {"How many {x} did {he} have at first?": "a+b"},
    ),
    _Kind("{A} had some {x}.|{He} {got} {a} more, and now has {b} {x}.", {"How many {x} did {he} start with?": "b-a"}),
    _Kind(
        "There were {a} {folk} in the {place}.|More came, and then there were {b} {folk}.",
        {"How many {folk} came?": "b-a"},
    ),
    # These problems combine and compare.
    _Kind(
        "{A} has {a} {x}.|{B} has {b} {x}.",
        {
            "How many {x} do they have {total}?": "a+b",
            "How many more {x} does {A} have than {B}?": "a-b",
            "How many more {x} does {B} have than {A}?": "b-a",
            "How many fewer {x} does {A} have than {B}?": "b-a",
        },
    ),
    _Kind(
        "A shop sold {a} {x}, {b} {y} and {c} {z}.",
        {
            "How many {x} and {z} did it sell {total}?": "a+c",
            "How many more {x} than {y} did it sell?": "a-b",
            "How many more {z} than {y} did it sell?": "c-b",
            "How many more {y} than {x} did it sell?": "b-a",
            "How many things did it sell {total}?": "a+b+c",
        },
    ),
    _Kind(
        "{A} {had} {a} {red} {x} and {b} {blue} {x}.|{He} {lost} {c} {red} {x} and {d} {blue} {x}.",
        {
            "How many {red} {x} are left?": "a-c",
            "How many {blue} {x} are left?": "b-d",
            "How many {x} are gone?": "c+d",
        },
    ),
    _Kind("{A} has {a} {x}.|{b} are {red} and the rest are {blue}.", {"How many {x} are {blue}?": "a-b"}),
    _Kind("{A} needs {a} {x}.|{He} already has {b} {x}.", {"How many more {x} does {he} need?": "a-b"}),
    _Kind("{A} has {a} {x}.|{B} has {b} more {x} than {A}.", {"How many {x} does {B} have?": "a+b"}),
    _Kind("{A} has {a} {x}.|{B} has {b} fewer {x} than {A}.", {"How many {x} does {B} have?": "a-b"}),
    _Kind("{A} has {a} {x}.|{He} has {b} more {x} than {B}.", {"How many {x} does {B} have?": "a-b"}),
    # These have equal groups and rates.
    _Kind("{A} has {m} {box}s of {x}.|Each {box} holds {a} {x}.", {"How many {x} does {he} have {total}?": "m*a"}),
    _Kind("{A} makes {a} {x} every {period}.", {"How many {x} does {he} make in {m} {period}s?": "a*m"}),
    _Kind("{A} shares {a} {x} equally among {m} {folk}.", {"How many {x} does each one get?": "a/m"}),
    _Kind("Each {box} holds {m} {x}.|{A} has {a} {x} to pack.", {"How many {box}s does {he} need?": "a/m"}),
    _Kind("{A} paid {a} dollars for {m} {box}s of {x}.", {"How much did each {box} cost?": "a/m"}),
    # These take two steps.
    _Kind(
        "{A} {had} {a} {x}.|{He} {lost} {b} {x}.|Then {he} {got} {c} new {x}.",
        {"How many {x} does {he} have now?": "a-b+c", "By how many did the new {x} outnumber those that went?": "c-b"},
    ),
    _Kind("{A} {had} {a} {x}.|{He} gave {b} {x} to {B} and {lost} {c} {x}.", {"How many {x} are left?": "a-b-c"}),
    _Kind("{A} {got} {m} {box}s with {a} {x} in each.|{He} {lost} {b} {x}.", {"How many {x} are left?": "m*a-b"}),
    _Kind(
        "{A} {had} {a} {x} and {lost} {b} of them.|{He} packed the rest with {m} {x} in each {box}.",
        {"How many {box}s did {he} fill?": "(a-b)/m"},
    ),
]
_ASIDES = ["{C} has {e} {w}.", "{C} is {e} years old.", "There are {e} {w} on the shelf.", "{A} also has {e} {w}."]
_RESULTS = {"+": "a sum", "-": "a difference", "*": "a product", "/": "a quotient"}
_OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}


def generate(split: Split, seed: int = 0) -> Iterator[Solution]:
    """Yield an endless stream of different problems."""
    rng = random.Random(f"{split} {seed}")
    seen: set[bytes] = set()
    while True:
        question, expression, answer = _draw(rng)
        digest = hashlib.sha256(question.encode()).digest()[:8]
        if (digest[0] < 64) == (split == "test") and digest not in seen:
            seen.add(digest)
            yield solution_from_expression(f"{split}-{seed}-{len(seen)}", question, expression, str(answer))


def explained(solution: Solution) -> Solution:
    """Return the solution with a thought that first names what is asked for."""
    results = ", then ".join(_RESULTS[symbol] for symbol in solution.code if symbol in _RESULTS)
    return replace(solution, reasoning=f"This asks for {results}: {solution.reasoning}")


def _draw(rng: random.Random) -> tuple[str, str, int]:
    kind, question = rng.choice([(kind, question) for kind in _KINDS for question in kind.questions])
    formula = kind.questions[question]
    while True:
        numbers = dict(zip("abcde", rng.sample(range(2, rng.choice([20, 100, 100, 400])), 5), strict=True))
        numbers["m"] = rng.randint(2, 12)
        answer = _evaluate(formula, numbers)
        if answer and len({*numbers.values()}) == len(numbers) and _plausible(kind, numbers):
            break
    he = rng.choice(list(_PEOPLE))
    name = rng.choice(_PEOPLE[he])
    others = rng.sample([other for names in _PEOPLE.values() for other in names if other != name], 2)
    words = {
        "A": name,
        "B": others[0],
        "C": others[1],
        "he": he,
        "He": he.title(),
        "him": "her" if he == "she" else "him",
    }
    words |= zip("xyzw", rng.sample(_THINGS, 4), strict=True)
    words |= zip(("red", "blue"), rng.sample(_COLOURS, 2), strict=True)
    words |= {key: rng.choice(options) for key, options in _WORDS.items()}
    facts = kind.facts.split("|")
    if rng.random() < 0.3:
        facts.insert(rng.choice([0, len(facts)]), rng.choice(_ASIDES))
    expression = re.sub("[a-z]", lambda letter: str(numbers[letter[0]]), formula)
    return " ".join([*facts, question]).format(**words, **numbers), expression, answer


def _plausible(kind: _Kind, numbers: dict[str, int]) -> bool:
    """Nobody parts with more than they have, whichever question is asked."""
    remainders = [formula for question, formula in kind.questions.items() if "left" in question or "now" in question]
    return all(_evaluate(formula, numbers) for formula in remainders)


def _evaluate(formula: str, numbers: dict[str, int]) -> int | None:
    """Evaluate from left to right. The result is None unless each step gives a whole number above 1."""
    first, *rest = (symbol for symbol in formula if symbol not in "()")
    value: float = numbers[first]
    for symbol, name in zip(rest[::2], rest[1::2], strict=True):
        value = _OPERATIONS[symbol](value, numbers[name])
        if value < 2 or value % 1:
            return None
    return int(value)
