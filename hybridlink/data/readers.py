"""The one reader of data files: rows of JSONL, JSON, CSV, TSV or parquet, gzipped or not."""

import codecs
import csv
import gzip
import io
import itertools
import json
import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from hybridlink.data import hub
from hybridlink.errors import InputError

QUESTION_COLUMNS = ("question_concat", "question_text", "question", "problem", "query", "prompt")
_HEADER_WORDS = {*QUESTION_COLUMNS, "output", "title", "text", "contents"}
_TITLE_ROWS = 10  # lines searched for a table's header


@dataclass(frozen=True)
class Row:
    values: dict[str, Any]  # keyed by column name in lower case
    where: str  # file and line, for messages

    def first(self, *columns: str) -> Any:
        """The value of the first of `columns` that is filled in, or None."""
        values = (self.values.get(column) for column in columns)
        return next((value for value in values if value is not None and str(value).strip() and value != []), None)

    def require(self, what: str, *columns: str) -> Any:
        if (value := self.first(*columns)) is None:
            found = ", ".join(key for key in self.values if self.first(key) is not None)
            raise InputError(f"{self.where}: no {what}; looked in {', '.join(columns)}, and the row has {found}")
        return value


def make_row(values: Any, where: str) -> Row:
    if not isinstance(values, Mapping):
        raise InputError(f"{where}: expected an object with named fields, found {type(values).__name__}")
    return Row({_column(key): value for key, value in values.items()}, where)


def read_rows(path: str | Path, config: str | None = None, split: str | None = None) -> Iterator[Row]:
    """`path` is a file, an `hf://` path or a Hub data set's id. Only a data set has a `config` and a `split`."""
    empty = True
    try:
        for row in _read(str(path), config, split):
            empty = False
            yield row
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path}: {getattr(error, 'strerror', None) or error}") from None
    if empty:
        raise InputError(f"{path}: no rows")


def _read(path: str, config: str | None, split: str | None) -> Iterator[Row]:
    if hub.is_data_set(path):
        for number, values in enumerate(hub.data_set_rows(path, config, split), 1):
            yield make_row(values, f"{path}, row {number}")
        return
    if config or split:
        raise InputError(f"{path}: `config` and `split` are for a Hub data set, not for a file")
    with hub.local_file(path).open("rb") as file:
        stream: Any = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
        if stream.peek(4)[:4] == b"PAR1":
            yield from _parquet(stream, path)
            return
        lines = _lines(stream, path)
        suffix = Path(path.lower().removesuffix(".gz")).suffix
        yield from _table(lines, path) if suffix in (".csv", ".tsv") else _json(lines, path)


def _lines(stream: Any, path: str) -> Iterator[str]:
    utf16 = stream.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    text = io.TextIOWrapper(stream, "utf-16" if utf16 else "utf-8-sig", errors="surrogateescape")
    number = 0
    try:
        for line in text:
            number += 1
            line.encode()  # fails on the bytes that did not decode
            if "\0" in line:
                raise UnicodeError
            yield line
    except UnicodeError:
        raise InputError(f"{path}, line {number or 1}: not UTF-8 or UTF-16 text; save the file as UTF-8") from None


def _json(lines: Iterator[str], path: str) -> Iterator[Row]:
    filled = ((number, line) for number, line in enumerate(lines, 1) if line.strip())
    for index, (number, line) in enumerate(filled):
        if index == 0 and (line.lstrip().startswith("[") or line.strip() == "{"):
            document = _parse_json(line + "".join(lines), path, number)
            for item, values in enumerate(document if isinstance(document, list) else [document], 1):
                yield make_row(values, f"{path}, item {item}")
        else:
            yield make_row(_parse_json(line.strip(), path, number), f"{path}, line {number}")


def _parse_json(text: str, path: str, first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {first_line + error.lineno - 1}: not valid JSON ({error.msg})") from None
    except (RecursionError, ValueError):
        raise InputError(f"{path}, line {first_line}: nested too deeply, or a number is too long") from None


def _table(lines: Iterator[str], path: str) -> Iterator[Row]:
    start = list(itertools.islice(lines, _TITLE_ROWS))
    if not start:
        return
    skipped, delimiter = _find_header(start, path)
    reader = csv.reader(
        itertools.chain(start[skipped:], lines), delimiter=delimiter, skipinitialspace=True, strict=True
    )
    try:
        header = [_column(cell) for cell in next(reader)]
        if twice := [name for name in header if name and header.count(name) > 1]:
            raise InputError(f"{path}, line {skipped + 1}: two columns are called {twice[0]!r}")
        for cells in reader:
            where = f"{path}, line {skipped + reader.line_num}"
            if any(cell.strip() for cell in cells[len(header) :]):
                raise InputError(f"{where}: more cells than the header has; put quotes around text with {delimiter!r}")
            if any(cell.strip() for cell in cells) and [*map(_column, cells)] != header:
                yield Row({name: cell for name, cell in zip(header, cells, strict=False) if name}, where)
    except csv.Error as error:
        raise InputError(f"{path}, line {skipped + reader.line_num}: {error}") from None


def _find_header(lines: Iterable[str], path: str) -> tuple[int, str]:
    """The first line that names a known column, and the delimiter under which it does."""
    alone = None  # a corpus may have one column
    for number, line in enumerate(lines):
        for delimiter in ",\t;|":
            cells = {_column(cell.strip().strip('"')) for cell in line.split(delimiter)} - {""}
            if len(cells) > 1 and _HEADER_WORDS & cells:
                return number, delimiter
            if cells in ({"text"}, {"contents"}) and not alone:
                alone = number, "\t" if ".tsv" in path.lower() else delimiter
    if not alone:
        raise InputError(f"{path}: no header line with columns such as question and answer, or title and text")
    return alone


def _parquet(stream: IO[bytes], path: str) -> Iterator[Row]:
    import pyarrow
    import pyarrow.parquet

    try:
        batches = pyarrow.parquet.ParquetFile(stream).iter_batches(batch_size=256)
        for number, values in enumerate((values for batch in batches for values in batch.to_pylist()), 1):
            yield make_row(values, f"{path}, row {number}")
    except pyarrow.ArrowException as error:
        raise InputError(f"{path}: not a whole parquet file ({error})") from None


def _column(name: object) -> str:
    return str(name).strip().lower().replace(" ", "_")
