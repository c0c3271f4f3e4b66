"""A scorer says how right a prediction is, from 0 to 1."""

import re
import string
from collections import Counter
from collections.abc import Callable, Iterable

from rewards.scorers.boxes import find_boxes
from rewards.scorers.exact import exact_score
from rewards.scorers.extraction import choice_letter, stated_math
from rewards.scorers.math_verifier import MathVerifier
from rewards.scorers.numbers import NOT_UNITS, close, join_thousands, plain_number

_MAX_CHARS = 1024
_DELIMITERS = re.compile(r"(?<!\\)(?:\$|\\[()\[\]])")
_SPACING = re.compile(r"(?:\\[,;!]){1,9}$")  # Spacing after a unit would keep Math-Verify from dropping the unit.
_LAST_TEXT = re.compile(r"\\(?:text|mbox|mathrm)\{([^{}]*)\}$")
_verifier = MathVerifier()


def math_score(answer: str, gold: str) -> float:
    if answer.strip() == gold.strip():
        return 1.0
    boxed = ", ".join(dict.fromkeys(box.content for box in find_boxes(gold)))
    answer, gold = _bare_latex(answer), _bare_latex(boxed or stated_math(gold) or gold)
    if answer == gold:
        return float(bool(answer))
    if max(len(answer), len(gold)) > _MAX_CHARS:  # Cutting a long answer short could turn a wrong one into a right one.
        return 0.0
    first, second = plain_number(answer), plain_number(gold)
    if first is not None and second is not None:
        return float(close(first, second))
    return float(_verifier.equivalent(answer, gold))


def _bare_latex(text: str) -> str:
    text = _SPACING.sub("", _DELIMITERS.sub("", join_thousands(text)).strip().rstrip(".").strip())
    # Math-Verify drops a last \text{} as a unit, even "million" or "or 4".
    return _LAST_TEXT.sub(lambda last: f" {last[1]}" if NOT_UNITS.search(last[1]) else last[0], text)


def choice_score(answer: str, gold: str) -> float:
    letter = choice_letter(answer)
    return float(letter is not None and letter == choice_letter(gold))


def qa_score(answer: str, gold: str) -> float:
    """Return the token F1, as HotpotQA defines it."""
    guess, truth = _words(answer), _words(gold)
    if guess != truth and any(words in (["yes"], ["no"], ["noanswer"]) for words in (guess, truth)):
        return 0.0
    if not guess or not truth:
        return float(answer.strip().lower() == gold.strip().lower())
    return 2 * (Counter(guess) & Counter(truth)).total() / (len(guess) + len(truth))


def exact_match(answer: str | None, golds: Iterable[str]) -> float:
    """Return HotpotQA's exact match, which asks for the same words in the same order."""
    return float(
        answer is not None and any(_words(answer) == _words(gold) and qa_score(answer, gold) for gold in golds)
    )


def _words(text: str) -> list[str]:
    text = (
        re.sub(r"\\(?:text|textbf|mathrm|mathbf)(?=\{)", "", text)
        .lower()
        .translate(str.maketrans("", "", string.punctuation))
    )
    return re.sub(r"\b(?:a|an|the)\b", " ", text).split()


SCORERS: dict[str, Callable[[str, str], float]] = {
    "math": math_score,
    "choice": choice_score,
    "qa": qa_score,
    "exact": exact_score,
}


def score(answer: str | None, golds: Iterable[str], kind: str) -> float:
    return 0.0 if answer is None else max(SCORERS[kind](answer, gold) for gold in golds)
