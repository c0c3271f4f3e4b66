"""For dense thoughts with the paper's link, this module says which gold tokens go together in one latent step.

Chunks follow the clauses of the reasoning. When they are cut at a fixed stride, they are hardly learnt at all.
"""

import dataclasses
import functools
import re
from collections.abc import Iterable, Sequence

from hybridlink.episode import Episode, Thought
from hybridlink.model.renderer import Renderer

_STEP_END = re.compile(r"(?:[.,;:!?][\"')]*|\n\s*)$")


def chunk_sizes(pieces: Sequence[str], limit: int) -> list[int]:
    """`pieces` are the texts of a span's tokens. A chunk ends with its clause, or with the last word that fits.

    An equation without spaces is cut after its `=`, or else after an operator, so that its numbers stay whole.
    """
    sizes: list[int] = []
    start = word = result = operand = 0  # These are where the open chunk and the last of each kind begin.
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


def condense(episodes: Iterable[Episode], renderer: Renderer, tokens_per_thought: int) -> list[Episode]:
    """Return gold episodes whose spans take a step for each chunk."""
    if tokens_per_thought == 1:
        return list(episodes)
    text_of = functools.cache(lambda token: renderer.decode([token]))

    def dense(thought: Thought) -> Thought:
        return dataclasses.replace(thought, chunks=chunk_sizes([*map(text_of, thought.ids)], tokens_per_thought))

    return [
        Episode([dense(part) if isinstance(part, Thought) else part for part in episode.segments], episode.end)
        for episode in episodes
    ]
