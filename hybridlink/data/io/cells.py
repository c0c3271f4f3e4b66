"""A spreadsheet writes numbers in its own language's way, and this module reads such a cell as an answer."""

import re
from collections.abc import Iterable

from hybridlink.data.io.rows import DecimalMark, Row, notice
from hybridlink.errors import InputError

_NO_VALUE = re.compile(r"#(?:DIV/0!|N/A|NAME\?|NULL!|NUM!|REF!|VALUE!)|#{3,}|N/A|n/a|NaN|nan")
_QUOTED = re.compile(r'="([^"]*)"')  # Excel keeps the leading zeros of a cell in this form.
_GROUP_SPACE = re.compile(r"[\u00a0\u202f\u2009](?=\d{3}(?!\d))")
_WITH_COMMA = re.compile(r"[-−]?(?:\d+|[1-9]\d{0,2}(?:[.\u00a0\u202f\u2009]\d{3})+)(?:,\d+)?")
_EITHER_WAY = re.compile(r"[-−]?[1-9]\d{0,2}[.,]\d{3}")
_ACCOUNTANTS = re.compile(r"\(\d+(?:\.\d+)?\)|\d[\d.,]*-")
_UNDECIDED = "nothing shows whether 1,250 and 1.250 hold a decimal mark, so they stay as typed; see `--decimals`"
_GUESSED = "commas are taken as decimal, so 3,5 is 3.5 and 1.250 is 1250; `--decimals point` keeps the cells as typed"


def decimal_mark(cells: Iterable[str]) -> DecimalMark:
    """Guess the decimal mark of a table with semicolons, the delimiter of languages that write 2,5 for 2.5."""
    numbers = [cell.strip() for cell in cells if not _EITHER_WAY.fullmatch(cell.strip())]
    if any(re.fullmatch(r"[-−]?[\d,]+\.\d+", number) for number in numbers):
        return "guessed point"
    commas = any("," in number and _WITH_COMMA.fullmatch(number) for number in numbers)
    return "guessed comma" if commas else "unknown"


def plain_answer(cell: str, row: Row) -> str:
    cell = cell.strip()
    if _NO_VALUE.fullmatch(cell):
        raise InputError(f'{row.where}: {cell!r} marks a missing answer; if it is the answer, write ["{cell}"]')
    if quoted := _QUOTED.fullmatch(cell):
        return quoted[1]
    if _ACCOUNTANTS.fullmatch(cell):
        notice(row.where, "an answer such as (5) or 5- stays as typed; if it is negative, write -5")
    if _WITH_COMMA.fullmatch(cell) and _has_decimal_comma(cell, row):
        return _GROUP_SPACE.sub("", cell).replace(".", "").replace(",", ".")
    return _GROUP_SPACE.sub("", cell) if re.fullmatch(r"[-−]?[\d\s]+(?:\.\d+)?", cell) else cell


def _has_decimal_comma(number: str, row: Row) -> bool:
    """Tell whether a number's comma is its decimal mark. If that is a guess and it matters, warn the user."""
    if row.decimal_mark in ("point", "comma") or not re.search("[.,]", number):
        return row.decimal_mark == "comma"
    either_way = _EITHER_WAY.fullmatch(number)
    if row.decimal_mark == "guessed point":
        if "," in number and not either_way:
            notice(row.where, "an answer such as 3,5 stays as typed; `--decimals comma` reads it as 3.5")
        return False
    if row.decimal_mark == "unknown" and either_way:
        notice(row.where, _UNDECIDED)
        return False
    notice(row.where, _GUESSED)
    return True
