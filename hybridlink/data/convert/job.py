"""`convert` runs a whole conversion, from a data set's rows to files of trajectories."""

import functools
import itertools
import json
import os
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, get_args

from hybridlink.config.loader import validate
from hybridlink.data.conversion import Record
from hybridlink.data.convert.layouts import LAYOUTS, Options, convert_rows, detect_format
from hybridlink.data.convert.report import reported
from hybridlink.data.fingerprint import fingerprint
from hybridlink.data.holdout import heldout_rows
from hybridlink.data.io.readers import scan_records, scan_rows
from hybridlink.data.io.rows import MAX_UNUSABLE, Decimals
from hybridlink.data.staging import Data
from hybridlink.errors import InputError, suggest
from hybridlink.markup import FormatName
from hybridlink.utils.console import counting
from hybridlink.utils.files import write_jsonl, write_text
from hybridlink.utils.journal import journal_of
from hybridlink.utils.outputs import check_files
from tools.settings import ToolSettings


def convert(
    data: Data,
    out: str | os.PathLike[str] | None,
    *,
    layout: str | None = None,
    format: FormatName | None = None,
    holdout: int | None = None,
    seed: int = 0,
    limit: int | None = None,
    config: str | None = None,
    split: str | None = None,
    columns: Mapping[str, str] | None = None,
    decimals: Decimals = "auto",
    tool_names: Mapping[str, str] | None = None,
    keep_unsupported: bool = False,
    max_unusable: float = MAX_UNUSABLE,
    overwrite: bool = False,
    **tool_settings: Any,
) -> None:
    """Turn a file, a Hub data set or rows into trajectories, and write them to `out`, or print them if it is None.

    The arguments are the options of `hybridlink data convert`. `tool_settings` holds `python` and `search`.
    """
    for key, value, choices in (("layout", layout, [*LAYOUTS]), ("format", format, get_args(FormatName))):
        if value not in (None, *choices):
            raise InputError(f"{key}: unknown value {value!r}; {suggest(str(value), choices)}")
    if holdout and not out:
        raise InputError("--holdout needs --out")
    if not 0 <= max_unusable < 1:
        raise InputError("--max-unusable must be at least 0 and below 1")
    if isinstance(data, str | os.PathLike):
        rows = scan_rows(name := os.fspath(data), config, split, columns or {}, decimals)
    else:
        rows = scan_records(data, name := "data", columns or {})
    rows, out = itertools.islice(rows, limit), Path(out) if out else None
    options = Options(validate(ToolSettings, tool_settings, "convert"), dict(tool_names or {}), keep_unsupported)
    heldout = out and out.with_suffix(".heldout.jsonl")
    # A held-out file of an earlier conversion would overlap with the new training rows, so it goes with them.
    stale = heldout if heldout and not holdout and _holds_trajectories(heldout) else None
    check_files([out, heldout if holdout else stale], overwrite, inputs=[name, options.tools.search.corpus])
    form, rows = (format, rows) if format else detect_format(rows, layout)
    work = functools.partial(convert_rows, layout=layout, options=options, form=form)
    with journal_of(out, [layout, options, fingerprint(options.tools), form]) as journal:
        records = reported(counting("converting", journal.results(enumerate(rows), work)), name, max_unusable)
        if out and heldout and holdout:
            _write_apart(records, out, heldout, holdout, seed)
        else:
            emit(records, out)
        if stale:
            stale.unlink()


def emit(records: Iterable[Record], out: Path | None) -> None:
    if out:
        write_jsonl(out, records)
        return
    for record in records:
        print(json.dumps(record))


def _holds_trajectories(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return (line := file.readline()).startswith(b'{"id": ') and b'"format_version": ' in line


def _write_apart(records: Iterable[Record], out: Path, heldout: Path, size: int, seed: int) -> None:
    with tempfile.TemporaryFile("w+", dir=out.parent) as spool:  # The draw needs all the questions first.
        spool.writelines(json.dumps(record) + "\n" for record in records)
        spool.seek(0)
        held = heldout_rows((_first_question(json.loads(line)) for line in spool), size, seed)
        for path in (heldout, out):
            spool.seek(0)
            write_text(path, (line for index, line in enumerate(spool) if (index in held) == (path == heldout)))


def _first_question(record: Record) -> str:
    return next((turn["question"] for turn in record.get("turns", [record]) if turn["question"]), "")
