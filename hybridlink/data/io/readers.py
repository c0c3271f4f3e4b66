"""The one reader of data files: rows of JSONL, JSON, CSV, TSV or parquet, gzipped or not, here or on the Hub."""

import codecs
import difflib
import gzip
import io
import re
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

from hybridlink.data.io import hub
from hybridlink.data.io.json_rows import json_rows
from hybridlink.data.io.rows import MAX_ROW_CHARS, Row, column_name, make_row
from hybridlink.data.io.table_rows import table_rows
from hybridlink.errors import InputError

__all__ = ["Row", "make_row", "parse_pairs", "read_rows"]

_PIECE_CHARS = 1 << 16
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")  # the second kind stand for bytes that did not decode


def read_rows(
    path: str | Path, config: str | None = None, split: str | None = None, columns: Mapping[str, str] | None = None
) -> Iterator[Row]:
    """`path` is a file, an `hf://` path or a Hub data set's id. Only a data set has a `config` and a `split`.

    `columns` leads from our column names to the file's.
    """
    for name in map(column_name, columns or ()):
        meant = difflib.get_close_matches(name, ["question", "answer"], n=1, cutoff=0.8)
        if meant and meant[0] not in name:
            raise InputError(f"the column mapping has {name!r} on its left side; did you mean {meant[0]!r}?")
    empty = True
    try:
        for row in _read(str(path), config, split, columns or {}):
            if row.first(*row.values) is not None:
                empty = False
                yield row.renamed(columns) if columns else row
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path}: {getattr(error, 'strerror', None) or error}") from None
    if empty:
        raise InputError(f"{path}: no rows")


def parse_pairs(text: str, option: str) -> dict[str, str]:
    """`a=b,c=d`, the way that an option spells a mapping."""
    pairs = [[part.strip() for part in pair.split("=", 1)] for pair in text.split(",") if pair.strip()]
    if not all(len(pair) == 2 and all(pair) for pair in pairs) or len({pair[0] for pair in pairs}) < len(pairs):
        raise InputError(f"{option}: expected NAME=NAME,NAME=NAME with each left side once, not {text!r}")
    return {pair[0]: pair[1] for pair in pairs}


def _read(path: str, config: str | None, split: str | None, columns: Mapping[str, str]) -> Iterator[Row]:
    if hub.is_data_set(path):
        for number, values in enumerate(hub.data_set_rows(path, config, split), 1):
            yield make_row(values, f"{path}, row {number}")
        return
    if config or split:
        raise InputError(f"{path}: `config` and `split` are for a Hub data set, not for a file")
    with hub.local_file(path).open("rb") as file:
        stream: Any = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
        start = stream.peek(4)[:4]
        if start == b"PAR1":
            yield from _parquet(stream, path)
        elif start in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"):
            raise InputError(f"{path}: a workbook or a zip archive; save the table as CSV, or unpack the archive")
        elif _is_table(path, stream.peek(64)[:64]):
            named = {column_name(part) for name in columns.values() for part in (name, name.partition(".")[0])}
            yield from table_rows(_text(stream, path, by_line=True), path, named)
        else:
            yield from json_rows(_text(stream, path, by_line=False), path)


def _is_table(path: str, start: bytes) -> bool:
    """Excel saves its UTF-16 tables as `.txt`, which may also be JSON."""
    suffix = Path(path.lower().removesuffix(".gz")).suffix
    first = start.decode(_encoding(start[:4]), "ignore").lstrip()[:1]
    return suffix in (".csv", ".tsv") or (suffix == ".txt" and first not in "{[")


def _text(stream: Any, path: str, by_line: bool) -> Iterator[str]:
    """Pieces of bounded size. Every kind of line end becomes a line feed."""
    text = io.TextIOWrapper(stream, _encoding(stream.peek(4)[:4]), errors="surrogateescape")
    line = 1
    try:
        while piece := text.readline(MAX_ROW_CHARS + 1) if by_line else text.read(_PIECE_CHARS):
            if fault := _NOT_TEXT.search(piece):
                line += piece.count("\n", 0, fault.start())
                if fault[0] == "\0":
                    raise InputError(f"{path}, line {line}: holds a NUL character, so it is damaged or not text")
                raise UnicodeError
            line += piece.count("\n")
            yield piece
    except UnicodeError:
        raise InputError(f"{path}, line {line}: not UTF-8 or UTF-16 text; save the file as UTF-8") from None


def _encoding(start: bytes) -> str:
    if start[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
        return "utf-16"
    zeros = [byte == 0 for byte in start]  # UTF-16 without its mark: the first characters are ASCII
    return "utf-16-le" if zeros == [False, True] * 2 else "utf-16-be" if zeros == [True, False] * 2 else "utf-8-sig"


def _parquet(stream: IO[bytes], path: str) -> Iterator[Row]:
    import pyarrow
    import pyarrow.parquet

    try:
        file = pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
        batches = file.iter_batches(batch_size=64, use_threads=False)
        for number, values in enumerate((values for batch in batches for values in batch.to_pylist()), 1):
            yield make_row(values, f"{path}, row {number}")
    except pyarrow.ArrowException as error:
        raise InputError(f"{path}: not a whole parquet file ({error})") from None
