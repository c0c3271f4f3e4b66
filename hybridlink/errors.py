"""Errors that a command reports as one plain line."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """The user's file, option or checkpoint is at fault, and the message says where."""


class RunStopped(RuntimeError):
    """Training cannot go on. The last checkpoint is intact."""


def suggest(word: str, known: Iterable[str]) -> str:
    """The end of a message about a name that is not among `known`."""
    names = list(known)
    nearest = difflib.get_close_matches(word, names, n=1)
    return f"did you mean {nearest[0]!r}?" if nearest else f"choose from {', '.join(names)}"


def check_format_version(found: object, supported: int, where: object) -> None:
    if not isinstance(found, int) or found < 1:
        raise InputError(f"{where}: format_version is {found!r}, which is not a version number")
    if found > supported:
        raise InputError(f"{where}: format_version {found} is newer than this release reads; upgrade HybridLink")
