"""Rows of CSV and TSV text, as spreadsheets and people write it. Every cell stays text."""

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
    or_fault,
    too_long,
)
from hybridlink.errors import InputError

_HEADER_WORDS = {*QUESTION_COLUMNS, "answer", "output", "title", "text", "contents"}
_HEADER_WORDS |= {"messages", "conversations", "rounds", "turns"}
_ALONE = {"text", "contents", "messages", "conversations", "turns"}  # these may be a table's only column
_TITLE_ROWS = 10  # lines searched for the header
_SAMPLE_ROWS = 100  # searched for the decimal mark
_QUOTING = 'a cell with a " needs quotes around it, and "" inside'
_INNER_COMMAS = re.compile(r"[(\[{][^()\[\]{}]{0,200}[)\]}]|\d,\d{3}\b")  # as in (1,2) and 1,000


class _Lines:
    """The text by line. It keeps those of the current row, and stops the row at the limit."""

    def __init__(self, pieces: Iterator[str], path: str) -> None:
        self._pieces, self._path = pieces, path
        self.row: list[str] = []
        self._start, self._size = 1, 0

    @property
    def where(self) -> str:
        return f"{self._path}, line {self._start}"

    def __iter__(self) -> Iterator[str]:
        for line in _split(self._pieces):
            self.row.append(line)
            self._size += len(line)
            if self._size > MAX_ROW_CHARS:
                raise too_long(self.where)
            if "\0" in line:
                raise InputError(f"{self.where}: holds a NUL character, so it is damaged or not text")
            yield line

    def end_row(self) -> None:
        self._start, self._size, self.row = self._start + len(self.row), 0, []


def _split(pieces: Iterator[str]) -> Iterator[str]:
    """Lines with their ends. One that is over the limit comes in parts."""
    rest = ""
    for piece in pieces:
        *whole, last = piece.split("\n")
        for line in whole:
            yield f"{rest}{line}\n"
            rest = ""
        rest += last
        if len(rest) > MAX_ROW_CHARS:
            yield rest
            rest = ""
    yield rest


def table_rows(pieces: Iterator[str], path: str, named: Collection[str], decimals: Decimals) -> Iterator[Row | BadRow]:
    """`named` are the columns in the user's mapping, which mark the header as the usual names do."""
    start = "".join(itertools.islice(pieces, 2))
    if not start.strip():
        return
    skipped, delimiter = _find_header(start.split("\n", _TITLE_ROWS)[:_TITLE_ROWS], path, {*named})
    rows = _rows(_Lines(itertools.chain([start], pieces), path), skipped, delimiter)
    sample = list(itertools.islice(rows, _SAMPLE_ROWS if (delimiter, decimals) == (";", "auto") else 0))
    cells = (cell for row in sample if isinstance(row, Row) for cell in row.values.values())
    mark: DecimalMark = decimal_mark(cells) if sample else "guessed point" if decimals == "auto" else decimals
    for row in itertools.chain(sample, rows):
        yield replace(row, decimal_mark=mark) if isinstance(row, Row) else row


def _rows(lines: _Lines, skipped: int, delimiter: str) -> Iterator[Row | BadRow]:
    csv.field_size_limit(max(MAX_ROW_CHARS, csv.field_size_limit()))
    header: list[str] = []
    try:
        for cells in csv.reader(_after(lines, skipped), delimiter=delimiter, skipinitialspace=True, strict=True):
            if not header:
                header = [*map(column_name, cells)]
                if twice := [name for name in header if name and header.count(name) > 1]:
                    raise InputError(f"{lines.where}: two columns are called {twice[0]!r}")
            elif any(cell.strip() for cell in cells) and [*map(column_name, cells)] != header:
                _check_quotes(lines, delimiter, len(header))
                yield or_fault(_row, header, cells, delimiter, lines.where)
            lines.end_row()
    except csv.Error as error:
        raise InputError(f"{lines.where}: {error}; {_QUOTING}") from None


def _after(lines: _Lines, skipped: int) -> Iterator[str]:
    text = iter(lines)
    for _ in itertools.islice(text, skipped):
        lines.end_row()
    return text


def _row(header: list[str], cells: list[str], delimiter: str, where: str) -> Row:
    if any(cell.strip() for cell in cells[len(header) :]):
        raise BadRow(f"{where}: more cells than the header has; put quotes around text with {delimiter!r}")
    return Row({name: cell for name, cell in itertools.zip_longest(header, cells, fillvalue="") if name}, where)


def _check_quotes(lines: _Lines, delimiter: str, width: int) -> None:
    """Two stray quotes make one valid cell of the rows between them. Then each of its lines has a row's delimiters."""
    if len(lines.row) < 2 or width < 2:
        return
    tight = re.compile(rf"{re.escape(delimiter)}(?=\S)")  # prose has a space after its commas
    counts = (len(tight.findall(_INNER_COMMAS.sub("_", line))) for line in lines.row)
    if all(count == width - 1 for count in counts):
        fault = f"a quoted cell runs over lines that each look like a row; {_QUOTING}"
        if len(lines.row) > 2:
            raise InputError(f"{lines.where}: {fault}. If it is one cell, put a space after its first {delimiter!r}")
        notice(lines.where, fault)


def _find_header(lines: list[str], path: str, named: set[str]) -> tuple[int, str]:
    """The line that names the most known columns, and the delimiter under which it does."""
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
