"""A corpus file's search index is built once, and is then found by the hash of the file's content."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import FileLock

from hybridlink.data.io.hub import local_file
from hybridlink.data.io.readers import read_rows
from hybridlink.data.io.rows import Row
from hybridlink.errors import InputError
from hybridlink.utils.console import log
from hybridlink.utils.digests import file_digest
from hybridlink.utils.files import new_folder, read_json, write_json
from tools.base import ToolUnavailable
from tools.search.bm25 import FORMAT_VERSION, Bm25Index, write_index
from tools.search.tool import Passage, split_contents

_TITLE_COLUMNS = ("title", "name", "heading")
_TEXT_COLUMNS = ("text", "contents", "content", "passage", "paragraph_text", "paragraph", "body", "document")
_NOISE = re.compile(r"\x1b\[[0-9;]*m|\0")  # Colour codes and padding would stick to words.


def open_index(name: str | Path, index_dir: Path | None = None) -> Bm25Index:
    corpus = local_file(str(name))
    cache = index_dir or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "hybridlink", "search")
    try:
        folder = cache / f"v{FORMAT_VERSION}-{file_digest(corpus)}"
    except OSError as error:
        raise InputError(f"{corpus}: {error.strerror}") from None
    try:
        return _stored(folder) or _build(corpus, folder)
    except ToolUnavailable as error:
        raise InputError(f"{corpus}: {error}") from None
    except OSError as error:
        raise InputError(f"cannot write an index in {cache} ({error.strerror}); set search.index_dir") from None


def _stored(folder: Path) -> Bm25Index | None:
    with suppress(OSError, ValueError, EOFError):  # The index is missing or damaged.
        if read_json(folder / "index.json").get("format_version") == FORMAT_VERSION:
            return Bm25Index(folder)
    return None


def _build(corpus: Path, folder: Path) -> Bm25Index:
    """Of the workers that need an index at the same time, one builds it and the others wait."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        if not _stored(folder):
            log.info("Indexing %s", corpus)
            with new_folder(folder) as partial:
                write_index(read_passages(corpus), partial)
                write_json(partial / "index.json", {"format_version": FORMAT_VERSION})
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
