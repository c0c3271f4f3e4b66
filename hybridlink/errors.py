"""A command reports these errors as one plain line."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """The user's file, option or checkpoint is at fault, and the message says where."""


class RunStopped(RuntimeError):
    """Training cannot go on. The last checkpoint is intact."""


def suggest(word: str, known: Iterable[str]) -> str:
    """Return the hint that ends a message about a name that is not among `known`."""
    names = list(known)
    nearest = difflib.get_close_matches(word, names, n=1)
    return f"did you mean {nearest[0]!r}?" if nearest else f"choose from {', '.join(names)}"


def check_format_version(found: object, supported: int, where: object) -> None:
    number = str(found).removesuffix(".0")  # A spreadsheet may have made it a float, or text.
    if not number.isdecimal() or int(number) < 1:
        raise InputError(f"{where}: format_version is {found!r}, which is not a version number")
    if int(number) > supported:
        raise InputError(f"{where}: format_version {found} is newer than this release reads; upgrade HybridLink")
