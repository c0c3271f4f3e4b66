"""A whole conversion, from a data set's rows to files of trajectories."""

import functools
import json
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from hybridlink.data.conversion import Record
from hybridlink.data.convert.layouts import Options, convert_rows, detect_format
from hybridlink.data.convert.report import reported
from hybridlink.data.fingerprint import fingerprint
from hybridlink.data.holdout import heldout_rows
from hybridlink.data.io.rows import BadRow, Row
from hybridlink.markup import FormatName
from hybridlink.utils.console import counting
from hybridlink.utils.files import write_jsonl, write_text
from hybridlink.utils.journal import journal_of
from hybridlink.utils.outputs import check_files


def convert_file(
    rows: Iterator[Row | BadRow],
    name: str,
    out: Path | None,
    options: Options,
    *,
    layout: str | None,
    form: FormatName | None,
    holdout: int | None,
    seed: int,
    max_unusable: float,
    overwrite: bool,
) -> None:
    """Convert the rows of the file `name`, and write them to `out`, or print them if there is none."""
    heldout = out and out.with_suffix(".heldout.jsonl")
    # A held-out file of an earlier conversion would overlap with the new training rows, so it goes with them.
    stale = heldout if heldout and not holdout and _holds_trajectories(heldout) else None
    check_files([out, heldout if holdout else stale], overwrite, inputs=[name, options.tools.search.corpus])
    form, rows = (form, rows) if form else detect_format(rows, layout)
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
