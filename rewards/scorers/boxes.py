"""This module finds the boxes in a text, and decides which of them make up its final answer."""

import re
from typing import NamedTuple

BOX = re.compile(r"\\(?:boxed|fbox|framebox)(?![A-Za-z])(?!\s+[A-Za-z]{2})\s*")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
# An unbraced box runs to the formula's end or to a word.
_UNBRACED = re.compile(r"(?:(?!\\[)\]]|[.,;](?:\s|$)|\s[A-Za-z]{2}|</)[^$\n])*")
_MARKUP = re.compile(r"\\(?:begin|end)\{\w+\*?\}|\\[A-Za-z]+|\\.|[$*{}]")

# What stands between two boxes says whether the second joins the first or replaces it.
_MAX_GAP_CHARS = 70
_CORRECTS = re.compile(
    r"\b(?:wait|no|not|rather|actually|sorry|oops|mean|instead|but|correct\w*|mistake|wrong|final\w*|so|thus|hence"
    r"|therefore|then|which|giv\w+|get|total|approximately|about|option|choice)\b",
    re.IGNORECASE,
)
_RESTATES = re.compile(r"[\s$]*(?:=|≈|\\approx)[\s$]*|.*(?:\\implies|\\Rightarrow|\\therefore).*", re.DOTALL)
_GUESSES = re.compile(r"\b(?:or|maybe|perhaps|possibly|alternatively)\b", re.IGNORECASE)
_LISTS = re.compile(r"\band\b|[,;]")


class Box(NamedTuple):
    start: int
    end: int
    content: str  # It is empty if the box never closes.


def find_boxes(text: str) -> list[Box]:
    """List the boxes in a text. Where boxes are nested, only the inner ones count."""
    openings = list(BOX.finditer(text))
    limits = [opening.start() for opening in openings[1:]] + [len(text)]
    boxes = [_read(text, opening, limit) for opening, limit in zip(openings, limits, strict=False)]
    return [box for box in boxes[:-1] if box.content] + boxes[-1:]


def final_boxes(text: str) -> list[str]:
    """Return the last box and those listed with it, without repeats, or nothing if the last one never closes.

    Guesses are listed too: together they equal no single answer, so hedging earns nothing.
    """
    boxes = find_boxes(text)
    if not boxes or not boxes[-1].content:
        return []
    first = len(boxes) - 1
    while first and _continues_list(text[boxes[first - 1].end : boxes[first].start]):
        first -= 1
    return list(dict.fromkeys(box.content for box in boxes[first:]))


def _read(text: str, opening: re.Match[str], limit: int) -> Box:
    start = opening.end()
    if not text.startswith("{", start):
        content = _UNBRACED.match(text, start, limit)
        assert content
        return Box(opening.start(), content.end(), content[0].strip())
    depth = 0
    for brace in _BRACE.finditer(text, start, limit):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return Box(opening.start(), brace.end(), text[start + 1 : brace.start()].strip())
    return Box(opening.start(), limit, "")


def _continues_list(gap: str) -> bool:
    words = " ".join(_MARKUP.sub(" ", gap).split())
    if len(words) > _MAX_GAP_CHARS or _CORRECTS.search(words) or _RESTATES.fullmatch(gap):
        return False
    same_sentence = not re.search(r"[.!?](?: |$)", words) and "\n\n" not in gap
    only_labels = not re.search(r"[A-Za-z]{3}|[^\W\dA-Za-z_]{2}", re.sub(r"\band\b", "", words))
    return bool(only_labels or _GUESSES.search(words) or (same_sentence and _LISTS.search(words)))
