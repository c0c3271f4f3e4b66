"""All data is read here, as rows of JSONL, JSON, CSV, TSV or parquet, gzipped or not, from disk or the Hub."""

import difflib
import gzip
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

from hybridlink.data.io import hub
from hybridlink.data.io.json_rows import json_rows
from hybridlink.data.io.rows import BadRow, Decimals, Row, column_name, make_row, with_backslashes
from hybridlink.data.io.table_rows import table_rows
from hybridlink.errors import InputError
from hybridlink.utils.text import text_lines

_JSON_START = re.compile(rb"[\s\0\xef\xbb\xbf\xfe\xff]*[{\[]")  # The bracket may follow a byte-order mark.


def read_rows(
    path: str | Path,
    config: str | None = None,
    split: str | None = None,
    columns: Mapping[str, str] | None = None,
    decimals: Decimals = "auto",
    published: bool = False,
) -> Iterator[Row]:
    """Yield the rows of a file, an `hf://` path or a Hub data set. Only a data set has a `config` and a `split`.

    `columns` maps our column names to the file's, and `decimals` says how a table writes its numbers. Users cannot
    edit a `published` benchmark, so its damaged LaTeX commands are restored and not refused.
    """
    for row in scan_rows(str(path), config, split, columns or {}, decimals, published):
        if isinstance(row, BadRow):
            raise row
        yield row


def scan_rows(
    path: str,
    config: str | None,
    split: str | None,
    columns: Mapping[str, str],
    decimals: Decimals,
    published: bool = False,
) -> Iterator[Row | BadRow]:
    """Yield rows as `read_rows` does, but yield a fault that spoils only its own row, and go on."""
    for name in map(column_name, columns):
        meant = difflib.get_close_matches(name, ["question", "answer"], n=1, cutoff=0.8)
        if meant and meant[0] not in name:
            raise InputError(f"the column mapping has {name!r} on its left side; did you mean {meant[0]!r}?")
    empty = True
    try:
        for raw in _read(path, config, split, columns, decimals):
            if published and isinstance(raw, Row) and isinstance(raw.values, Mapping):
                texts = {key: with_backslashes(text) for key, text in raw.values.items() if isinstance(text, str)}
                raw = replace(raw, values=raw.values | texts)
            if row := _checked(raw, columns) if isinstance(raw, Row) else raw:
                empty = False
                yield row
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path}: {getattr(error, 'strerror', None) or error}") from None
    if empty:
        raise InputError(f"{path}: no rows")


def scan_records(records: Iterable[Any], name: str, columns: Mapping[str, str]) -> Iterator[Row | BadRow]:
    """Yield the rows of a list of mappings or of a `datasets.Dataset`, as `scan_rows` yields those of a file."""
    for number, values in enumerate(records, 1):
        if row := _checked(Row(values, f"{name}, row {number}", padded=hasattr(records, "features")), columns):
            yield row


def _checked(raw: Row, columns: Mapping[str, str]) -> Row | BadRow | None:
    """Return the row with our column names, its fault, or None if it is blank."""
    try:
        row = make_row(raw.values, raw.where, raw.decimal_mark, raw.padded)
        return None if row.first(*row.values) is None else row.renamed(columns)
    except BadRow as fault:
        return fault


def parse_pairs(text: str, option: str) -> dict[str, str]:
    """Parse an option's mapping, which is spelt `a=b,c=d`."""
    pairs = [[part.strip() for part in pair.split("=", 1)] for pair in text.split(",") if pair.strip()]
    if not all(len(pair) == 2 and all(pair) for pair in pairs) or len({pair[0] for pair in pairs}) < len(pairs):
        raise InputError(f"{option}: expected NAME=NAME,NAME=NAME with each left side once, not {text!r}")
    return {pair[0]: pair[1] for pair in pairs}


def _read(
    path: str, config: str | None, split: str | None, columns: Mapping[str, str], decimals: Decimals
) -> Iterator[Row | BadRow]:
    if hub.is_data_set(path):
        yield from _numbered(hub.data_set_rows(path, config, split), path)
        return
    if config or split:
        raise InputError(f"{path}: `config` and `split` are for a Hub data set, not for a file")
    with hub.local_file(path).open("rb") as file:
        stream: Any = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
        magic = stream.peek(4)[:4]
        if magic == b"PAR1":
            yield from _numbered(_parquet(stream, path), path)
            return
        if magic in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"):
            raise InputError(f"{path}: a workbook or a zip archive; save the table as CSV, or unpack the archive")
        suffix = Path(path.lower().removesuffix(".gz")).suffix
        # Excel saves its UTF-16 tables as `.txt`, which may also be JSON.
        if suffix in (".csv", ".tsv") or (suffix == ".txt" and not _JSON_START.match(stream.peek(256))):
            named = {column_name(part) for name in columns.values() for part in (name, name.partition(".")[0])}
            yield from table_rows(text_lines(stream, path), path, named, decimals)
        else:
            yield from json_rows(text_lines(stream, path, is_json=True), path)


def _numbered(records: Iterator[dict[str, Any]], path: str) -> Iterator[Row]:
    return (Row(values, f"{path}, row {number}", padded=True) for number, values in enumerate(records, 1))


def _parquet(stream: IO[bytes], path: str) -> Iterator[dict[str, Any]]:
    import pyarrow
    import pyarrow.parquet

    try:
        file = pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
        for batch in file.iter_batches(batch_size=64, use_threads=False):
            yield from batch.to_pylist()
    except pyarrow.ArrowException as error:
        raise InputError(f"{path}: not a whole parquet file ({error})") from None
