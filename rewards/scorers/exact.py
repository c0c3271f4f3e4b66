"""This is GAIA's quasi-exact match. The gold answer decides whether a number, a list or a string is expected."""

import math
import re
import string

_PUNCTUATION = str.maketrans("", "", string.punctuation)


def exact_score(answer: str, gold: str) -> float:
    answer, gold = _plain(answer), _plain(gold)
    if _number(gold) is not None or not re.search("[,;]", gold):
        return float(_same(answer, gold, punctuation=False))
    given, expected = re.split("[,;]", answer), re.split("[,;]", gold)
    pairs = zip(given, expected, strict=False)
    return float(len(given) == len(expected) and all(_same(*pair, punctuation=True) for pair in pairs))


def _same(answer: str, gold: str, punctuation: bool) -> bool:
    if (value := _number(gold)) is not None:
        return _number(re.sub("[$%,]", "", answer)) == value
    # Without the second test, any two signs would be equal.
    if not punctuation and gold.translate(_PUNCTUATION).strip():
        answer, gold = answer.translate(_PUNCTUATION), gold.translate(_PUNCTUATION)
    return "".join(answer.lower().split()) == "".join(gold.lower().split())


def _number(text: str) -> float | None:
    try:
        return value if math.isfinite(value := float(text)) else None
    except ValueError:
        return None


def _plain(text: str) -> str:
    """Remove what a box or a sentence adds, since GAIA's rule expects bare text."""
    text = re.sub(r"\\(?:text|textbf|mathrm)\{([^{}]*)\}", r"\1", text).replace("{,}", ",")
    return re.sub(r"\\(?=[ $%&_#])|\*\*", "", text).strip().removesuffix(".") or text
