"""An episode that could not be scored counts in every mean, in a way that can never raise it."""

from collections.abc import Sequence


def with_floor(scores: Sequence[float | None], floor: float = 0.0) -> list[float]:
    """Replace each missing score by `floor`, or by the lowest score if that is lower."""
    floor = min([floor, *(score for score in scores if score is not None)])
    return [floor if score is None else score for score in scores]
