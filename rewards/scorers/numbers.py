"""Most answers are plain numbers, which are compared without a computer algebra system."""

import re
from fractions import Fraction

_DECORATION = re.compile(r"\\?[$€£]|\*\*(?!\w)|^\*\*|\\[!,; ]|\\(?:text|textbf|mathrm|mathbf)(?=\{)")
_PLAIN = re.compile(
    r"(?P<number>[-+]?(?:[1-9]\d{0,2}(?:,\d{3})+|\d+|(?=\.\d))(?:\.\d+)?(?:e[-+]?\d{1,3})?|[-+]?\d+/0*[1-9]\d*)"
    r"(?P<unit>(?: +\(?[a-z]{3,}\)?){0,3})"
)
_SPACED = re.compile(r"(?<![\w.^])[1-9]\d{0,2}(?:(?:[ ~\u00a0\u2009\u202f]|\\[,;: ] ?)\d{3})+(?!\d)")
NOT_UNITS = re.compile(
    r"\b(?:hundred|thousand|[a-z]+illion|dozen|half|halves|squared|cubed|factorial|percent|or"
    r"|plus|minus|sqrt|sin|cos|tan|log|exp)s?\b"
)


def join_thousands(text: str) -> str:
    """`36 000` becomes `36000`, which a parser would otherwise take for a product."""
    return _SPACED.sub(lambda number: re.sub(r"\D", "", number[0]), text)


def plain_number(text: str) -> Fraction | None:
    """Return the value of `1,250`, `$12.00.`, `3/4` or `9 (apples)`, or None for anything that needs real parsing."""
    text = _DECORATION.sub("", text.replace("{,}", ",").replace("−", "-"))
    text = re.sub(r"(?<![\^_])\{([^{}]*)\}", r" \1", text) if "\\" not in text else text
    match = _PLAIN.fullmatch(text.strip().rstrip(".").strip().lower())
    if not match or NOT_UNITS.search(match["unit"]):
        return None
    return Fraction(match["number"].replace(",", ""))


def close(first: Fraction, second: Fraction) -> bool:
    """Tell whether two numbers differ only by floating-point noise, or rounding at the sixth significant decimal."""
    if first.denominator == second.denominator == 1:
        return first == second
    size = max(abs(first), abs(second))
    return abs(first - second) <= min(size * 2, Fraction(1)) / 10**6 + min(size / 10**14, Fraction(1, 1000))
