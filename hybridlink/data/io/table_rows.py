"""This reader takes CSV and TSV as spreadsheets and people write them. Every cell stays text."""

import csv
import itertools
import re
from collections.abc import Collection, Iterator
from dataclasses import replace

from hybridlink.data.io.cells import decimal_mark
from hybridlink.data.io.rows import (
    MAX_ROW_CHARS,
    QUESTION_COLUMNS,
    BadRow,
    DecimalMark,
    Decimals,
    Row,
    column_name,
    notice,
    too_long,
)
from hybridlink.errors import InputError

_HEADER_WORDS = {*QUESTION_COLUMNS, "answer", "output", "title", "text", "contents"}
_HEADER_WORDS |= {"messages", "conversations", "rounds", "turns"}
_ALONE = {"text", "contents", "messages", "conversations", "turns"}  # These may be a table's only column.
_TITLE_ROWS = 10  # The header is sought in this many lines.
_SAMPLE_ROWS = 100  # The decimal mark is sought in this many rows.
_QUOTING = 'a cell with a " needs quotes around it, and "" inside'
# The commas of (1,2) and 1,000 are not delimiters.
_INNER_COMMAS = re.compile(r"[(\[{][^()\[\]{}]{0,200}[)\]}]|\d,\d{3}\b")


def table_rows(pieces: Iterator[str], path: str, named: Collection[str], decimals: Decimals) -> Iterator[Row | BadRow]:
    """Yield a table's rows. `named` has the columns of the user's mapping, which mark the header as our names do."""
    start = [*itertools.islice(pieces, _TITLE_ROWS)]
    if not "".join(start).strip():
        return
    skipped, delimiter = _find_header(start, path, {*named})
    rows = _rows(itertools.chain(start[skipped:], pieces), path, skipped + 1, delimiter)
    sample = [*itertools.islice(rows, _SAMPLE_ROWS if delimiter == ";" else 0)]
    cells = (cell for row in sample if isinstance(row, Row) for cell in row.values.values())
    mark: DecimalMark = decimals if decimals != "auto" else decimal_mark(cells) if sample else "guessed point"
    for row in itertools.chain(sample, rows):
        yield replace(row, decimal_mark=mark) if isinstance(row, Row) else row


def _rows(pieces: Iterator[str], path: str, line: int, delimiter: str) -> Iterator[Row | BadRow]:
    csv.field_size_limit(max(MAX_ROW_CHARS, csv.field_size_limit()))
    header: list[str] = []
    lines: list[str] = []  # These are the lines of the current row.
    where = f"{path}, line {line}"

    def feed() -> Iterator[str]:
        text, size = "", 0
        for piece in itertools.chain(pieces, ["\n"]):
            text, size = text + piece, len(piece) + (size if lines or text else 0)
            if size > MAX_ROW_CHARS:
                raise too_long(where)
            if text.endswith("\n"):
                lines.append(text)
                yield text
                text = ""

    try:
        for cells in csv.reader(feed(), delimiter=delimiter, skipinitialspace=True, strict=True):
            if not header:
                header = [*map(column_name, cells)]
                if twice := [name for name in header if name and header.count(name) > 1]:
                    raise InputError(f"{where}: two columns are called {twice[0]!r}")
            elif any(cell.strip() for cell in cells[len(header) :]):
                yield BadRow(f"{where}: more cells than the header has; put quotes around text with {delimiter!r}")
            elif any(cell.strip() for cell in cells) and [*map(column_name, cells)] != header:
                _check_quotes(lines, delimiter, len(header), where)
                named = itertools.zip_longest(header, cells, fillvalue="")
                yield Row({name: cell for name, cell in named if name}, where)
            line += len(lines)
            where, lines[:] = f"{path}, line {line}", []
    except csv.Error as error:
        raise InputError(f"{where}: {error}; {_QUOTING}") from None


def _check_quotes(lines: list[str], delimiter: str, width: int, where: str) -> None:
    """Find rows that two stray quotes have made into one valid cell. Each of its lines has a row's delimiters."""
    tight = rf"{re.escape(delimiter)}(?=\S)"  # Prose has a space after its commas.
    counts = (len(re.findall(tight, _INNER_COMMAS.sub("_", line))) for line in lines)
    if len(lines) > 1 and width > 1 and all(count == width - 1 for count in counts):
        fault = f"a quoted cell runs over lines that each look like a row; {_QUOTING}"
        if len(lines) > 2:
            raise InputError(f"{where}: {fault}. If it is one cell, put a space after its first {delimiter!r}")
        notice(where, fault)


def _find_header(lines: list[str], path: str, named: set[str]) -> tuple[int, str]:
    """Return the index of the line that names the most known columns, and the delimiter under which it does."""
    found = []
    for number, line in enumerate(lines):
        for delimiter in "\t,;|" if ".tsv" in path.lower() else ",\t;|":
            cells = {column_name(cell.strip().strip('"')) for cell in line.split(delimiter)} - {""}
            if known := cells & (named | (_HEADER_WORDS if len(cells) > 1 else _ALONE)):
                found.append(((len(known), len(cells) > 1), number, delimiter))
    if not found:
        raise InputError(
            f"{path}: no header line with columns such as question and answer, or title and text; "
            "add one, or give a column mapping"
        )
    return max(found, key=lambda candidate: candidate[0])[1:]
