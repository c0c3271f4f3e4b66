"""Bytes that a user saved, as text: UTF-8, UTF-16, or the Windows-1252 that Excel writes."""

import functools
import io
from collections.abc import Iterator
from typing import Any

import chardet

from hybridlink.errors import InputError
from hybridlink.utils.console import log

_SAMPLE_BYTES, _PIECE_CHARS = 1 << 20, 1 << 16
# With more to choose from, chardet takes a short file's é or € for a letter of another code page.
_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")
_detect = functools.partial(
    chardet.detect, max_bytes=_SAMPLE_BYTES, include_encodings=_ENCODINGS, no_match_encoding=None
)


def read_text(stream: Any, name: object) -> str:
    return "".join(text_lines(stream, name))


def text_lines(stream: Any, name: object) -> Iterator[str]:
    """The lines of a binary stream, a long one in pieces. Every line end is a line feed. `name` is for messages."""
    data, line = io.BufferedReader(stream, _SAMPLE_BYTES), 1
    found = _detect(data.peek())["encoding"]
    if found == "Windows-1252":
        log.warning("%s: read as Windows-1252. If its characters come out wrong, save it as UTF-8.", name)
    with io.TextIOWrapper(data, "utf-8" if found in ("ascii", None) else found) as text:  # ASCII may go on as UTF-8
        try:
            while piece := text.readline(_PIECE_CHARS):
                if "\0" in piece:
                    raise InputError(f"{name}, line {line}: holds a NUL character, so it is damaged or not text")
                line += piece.endswith("\n")
                yield piece
        except UnicodeDecodeError as error:
            line += error.object[: error.start].decode(error.encoding).count("\n")
            raise InputError(f"{name}, line {line}: not text in {text.encoding}; save the file as UTF-8") from None
