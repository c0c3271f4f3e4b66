"""Rows of CSV and TSV text, as spreadsheets and people write it. Every cell stays text."""

import csv
import itertools
from collections.abc import Collection, Iterator
from dataclasses import replace

from hybridlink.data.io.cells import decimal_mark
from hybridlink.data.io.rows import MAX_ROW_CHARS, QUESTION_COLUMNS, Row, column_name, too_long
from hybridlink.errors import InputError

_HEADER_WORDS = {*QUESTION_COLUMNS, "answer", "output", "title", "text", "contents"}
_HEADER_WORDS |= {"messages", "conversations", "rounds", "turns"}
_ALONE = {"text", "contents", "messages", "conversations", "turns"}  # these may be a table's only column
_TITLE_ROWS = 10  # lines searched for the header
_SAMPLE_ROWS = 100  # searched for the decimal mark


class _Lines:
    """Counts lines, and stops a row at the limit however many lines and cells it has."""

    def __init__(self, lines: Iterator[str], path: str, skipped: int) -> None:
        self._lines, self._path = lines, path
        self._number = self._row_start = skipped
        self._size = 0

    @property
    def where(self) -> str:
        return f"{self._path}, line {self._row_start + 1}"

    def __iter__(self) -> Iterator[str]:
        for line in self._lines:
            self._number += 1
            self._size += len(line)
            if self._size > MAX_ROW_CHARS:
                raise too_long(self.where)
            yield line

    def end_row(self) -> None:
        self._row_start, self._size = self._number, 0


def table_rows(text: Iterator[str], path: str, named: Collection[str]) -> Iterator[Row]:
    """`named` are the columns in the user's mapping, which mark the header as the usual names do."""
    start: list[str] = []
    for line in itertools.islice(text, _TITLE_ROWS):
        if len(line) > MAX_ROW_CHARS:
            raise too_long(f"{path}, line {len(start) + 1}")
        start.append(line)
    if not any(line.strip() for line in start):
        return
    skipped, delimiter = _find_header(start, path, {*named})
    rows = _rows(_Lines(itertools.chain(start[skipped:], text), path, skipped), delimiter)
    sample = list(itertools.islice(rows, _SAMPLE_ROWS if delimiter == ";" else 0))
    mark = decimal_mark(cell for row in sample for cell in row.values.values()) if sample else "."
    yield from (replace(row, decimal_mark=mark) for row in itertools.chain(sample, rows))


def _rows(lines: _Lines, delimiter: str) -> Iterator[Row]:
    csv.field_size_limit(max(MAX_ROW_CHARS, csv.field_size_limit()))
    header: list[str] = []
    try:
        for cells in csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True):
            if not header:
                header = [*map(column_name, cells)]
                if twice := [name for name in header if name and header.count(name) > 1]:
                    raise InputError(f"{lines.where}: two columns are called {twice[0]!r}")
            elif any(cell.strip() for cell in cells[len(header) :]):
                raise InputError(
                    f"{lines.where}: more cells than the header has; put quotes around text with {delimiter!r}"
                )
            elif any(cell.strip() for cell in cells) and [*map(column_name, cells)] != header:
                cells += [""] * (len(header) - len(cells))
                yield Row({name: cell for name, cell in zip(header, cells, strict=False) if name}, lines.where)
            lines.end_row()
    except csv.Error as error:
        raise InputError(f'{lines.where}: {error}; a cell with a " needs quotes around it, and "" inside') from None


def _find_header(lines: list[str], path: str, named: set[str]) -> tuple[int, str]:
    """The line that names the most known columns, and the delimiter under which it does."""
    found = []
    for number, line in enumerate(lines):
        for delimiter in "\t,;|" if ".tsv" in path.lower() else ",\t;|":
            cells = {column_name(cell.strip().strip('"')) for cell in line[:100_000].split(delimiter)} - {""}
            if known := cells & (named | (_HEADER_WORDS if len(cells) > 1 else _ALONE)):
                found.append(((len(known), len(cells) > 1), number, delimiter))
    if not found:
        raise InputError(
            f"{path}: no header line with columns such as question and answer, or title and text; "
            "add one, or give a column mapping"
        )
    return max(found, key=lambda candidate: candidate[0])[1:]
