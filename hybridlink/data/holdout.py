"""Rows are held out by question, so that no held-out question is also trained on."""

import random
from collections.abc import Iterable

from hybridlink.errors import InputError
from hybridlink.utils.digests import value_digest


def heldout_rows(questions: Iterable[str], size: int, seed: int = 0) -> set[int]:
    """Draw whole questions until they have at least `size` rows, and return the indices of those rows.

    `questions` has the question of each row. Two that differ only in case or spacing count as one.
    """
    rows_of: dict[str, list[int]] = {}
    for index, question in enumerate(questions):
        rows_of.setdefault(value_digest(question.casefold().split()), []).append(index)
    groups, held = list(rows_of.values()), set[int]()
    small = [group for group in groups if len(group) <= size]  # A greeting that opens many chats would overshoot.
    candidates = small if sum(map(len, small)) >= size else groups
    for group in random.Random(seed).sample(candidates, min(size, len(candidates))):
        if len(held) < size:
            held.update(group)
    if len(held) == (total := sum(map(len, groups))):
        raise InputError(
            f"holding out {size} rows leaves nothing to train on: there are {total} rows of {len(groups)} questions"
        )
    return held
