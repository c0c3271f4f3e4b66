"""Dense thoughts: which of a span's gold tokens go together in one latent step.

Chunks follow the reasoning: its clauses, or the tokens that a model finds hard.
Cut at a fixed stride, they are hardly learnt at all.
"""

import dataclasses
import functools
import re
from collections.abc import Iterable, Sequence

import numpy as np

from hybridlink.episode import Episode, Thought
from hybridlink.model.renderer import Renderer

_STEP_END = re.compile(r"(?:[.,;:!?][\"')]*|\n\s*)$")
_RESULT = re.compile(r"= ?[$-]{0,2}(\d+(?:[.,]\d+)*)")


def chunk_sizes(pieces: Sequence[str], limit: int) -> list[int]:
    """`pieces` are the texts of a span's tokens. A chunk ends with its clause, or with the last word that fits.

    An equation without spaces is cut after its `=`, or else after an operator, so that its numbers stay whole.
    """
    sizes: list[int] = []
    start = word = result = operand = 0  # where the open chunk begins, and the last of each
    for index, piece in enumerate(pieces):
        if piece[:1].isspace():
            word = index
        elif piece[:1].isdigit() and pieces[index - 1].endswith("="):
            result = index
        elif piece[:1].isdigit() and pieces[index - 1].endswith(("+", "-", "*", "/")):
            operand = index
        if index - start == limit:
            sizes.append(next(cut for cut in (word, result, operand, index) if cut > start) - start)
            start += sizes[-1]
        following = pieces[index + 1] if index + 1 < len(pieces) else None
        in_number = piece in (".", ",", ":") and pieces[index - 1][-1:].isdigit() and (following or "")[:1].isdigit()
        if following is None or (_STEP_END.search(piece) and not in_number and following.strip("\n")):
            sizes.append(index + 1 - start)
            start = index + 1
    return sizes


def surprisal_threshold(surprisals: np.ndarray, density: int) -> float:
    """The surprisal that one token in `density` is above."""
    below = len(surprisals) - round(len(surprisals) / density)
    # The spans' first tokens are infinite, and have to stay above it.
    return float(min(np.sort(surprisals)[below - 1], np.finfo(np.float32).max)) if below else -np.inf


def starts_by_surprisal(surprisals: np.ndarray, threshold: float, limit: int) -> np.ndarray:
    """A chunk starts at a token above `threshold`, and runs through the predictable ones after it, up to `limit`."""
    places = np.arange(len(surprisals))
    return (places - np.maximum.accumulate(places * (surprisals > threshold))) % limit == 0


def starts_by_digit(pieces: Sequence[str], limit: int) -> np.ndarray:
    """Surprisal's rule with digits as the hard tokens, so that no step has more than one to copy or to work out."""
    return starts_by_surprisal(_digits(pieces), 0, limit)


def starts_by_equation(pieces: Sequence[str], limit: int) -> np.ndarray:
    """By clause, and at each digit of a number after `=`: a step can copy several digits, but works out only one."""
    text = "".join(pieces)
    in_result = np.zeros(len(text) + 1, bool)  # by the offset after a character
    for result in _RESULT.finditer(text):
        in_result[result.start(1) + 1 : result.end(1) + 1] = True
    starts = _digits(pieces) & in_result[np.cumsum([*map(len, pieces)], dtype=int)]
    starts[np.cumsum([0, *chunk_sizes(pieces, limit)])[:-1]] = True
    return starts


def _digits(pieces: Sequence[str]) -> np.ndarray:
    return np.array([piece.lstrip()[:1].isdigit() for piece in pieces], bool)


def condense(episodes: Iterable[Episode], renderer: Renderer, tokens_per_thought: int) -> list[Episode]:
    """Gold episodes whose spans take a step for each chunk."""
    if tokens_per_thought == 1:
        return list(episodes)
    text_of = functools.cache(lambda token: renderer.decode([token]))

    def dense(thought: Thought) -> Thought:
        return dataclasses.replace(thought, chunks=chunk_sizes([*map(text_of, thought.ids)], tokens_per_thought))

    return [
        Episode([dense(part) if isinstance(part, Thought) else part for part in episode.segments], episode.end)
        for episode in episodes
    ]
