"""A corpus file's search index is built once, and is then found by the hash of the file's content."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from hybridlink.data.io.hub import local_file
from hybridlink.data.io.readers import read_rows
from hybridlink.data.io.rows import Row
from hybridlink.errors import InputError
from hybridlink.utils.console import log
from hybridlink.utils.digests import file_digest
from hybridlink.utils.files import read_json, write_json
from tools.base import ToolUnavailable
from tools.search.bm25 import FORMAT_VERSION, Bm25Index, write_index
from tools.search.tool import Passage, split_contents

_TITLE_COLUMNS = ("title", "name", "heading")
_TEXT_COLUMNS = ("text", "contents", "content", "passage", "paragraph_text", "paragraph", "body", "document")
_NOISE = re.compile(r"\x1b\[[0-9;]*m|\0")  # Colour codes and padding would stick to words.


def open_index(name: str | Path, index_dir: Path | None = None) -> Bm25Index:
    corpus = local_file(str(name))
    cache = index_dir or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "hybridlink", "search")
    folder = cache / f"v{FORMAT_VERSION}-{_digest(corpus)}"
    if folder.exists():
        with suppress(OSError, ValueError, EOFError):
            if read_json(folder / "index.json").get("format_version") == FORMAT_VERSION:
                return Bm25Index(folder)
        shutil.rmtree(folder, ignore_errors=True)  # The index is damaged.
    log.info("Indexing %s", corpus)
    try:
        _build(corpus, folder)
    except ToolUnavailable as error:
        raise InputError(f"{corpus}: {error}") from None
    except OSError as error:
        raise InputError(f"cannot write an index in {cache} ({error.strerror}); set search.index_dir") from None
    return Bm25Index(folder)


def read_passages(corpus: Path) -> Iterator[Passage]:
    """Rows whose text is empty are left out and counted. Large corpora have a few."""
    empty = 0
    for row in read_rows(corpus):
        if row.first(*_TEXT_COLUMNS) is None and row.values.keys() & {*_TEXT_COLUMNS}:
            empty += 1
            continue
        title = _text(row.first(*_TITLE_COLUMNS) or "", row)
        text = _text(row.require("text", *_TEXT_COLUMNS), row)
        combined = not title and row.first("contents") and not row.first("text")
        yield split_contents(text) if combined else Passage(title, text)
    if empty:
        log.warning("%s: left out %d row(s) with an empty text", corpus, empty)


def _text(value: Any, row: Row) -> str:
    """Return a title or a passage as text, joining it if it is a list of sentences."""
    parts = value if isinstance(value, list) else [value]
    if not all(isinstance(part, str | int | float) for part in parts):
        raise InputError(f"{row.where}: a title or a passage should be text, not {str(value)[:40]!r}")
    return " ".join(_NOISE.sub("", str(part)).strip() for part in parts)


def _digest(corpus: Path) -> str:
    try:
        return file_digest(corpus)
    except OSError as error:
        raise InputError(f"{corpus}: {error.strerror}") from None


def _build(corpus: Path, folder: Path) -> None:
    """Build an index. Processes that do so at once each use a folder of their own, and the first rename wins."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".partial-") as scratch:
        partial = Path(scratch, "index")
        partial.mkdir()
        write_index(read_passages(corpus), partial)
        write_json(partial / "index.json", {"format_version": FORMAT_VERSION})
        try:
            partial.rename(folder)
        except OSError:
            if not folder.exists():
                raise
