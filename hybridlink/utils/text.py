"""A user's JSON file is Unicode by its standard, and chardet tells the encoding of any other text."""

import functools
import io
import json
from collections.abc import Iterator
from typing import Any

import chardet

from hybridlink.errors import InputError
from hybridlink.utils.console import log

_SAMPLE_BYTES, _PIECE_CHARS = 1 << 20, 1 << 16
# Excel writes these. With more to choose from, chardet takes a short file's é for a letter of a DOS code page.
_ENCODINGS = (
    "ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be",
    "cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "cp1255", "cp1256", "gb18030", "big5", "cp932", "cp949",
)  # fmt: skip
_detect = functools.partial(
    chardet.detect, max_bytes=_SAMPLE_BYTES, include_encodings=_ENCODINGS, no_match_encoding=None
)


def read_text(stream: Any, name: object) -> str:
    return "".join(text_lines(stream, name))


def text_lines(stream: Any, name: object, is_json: bool = False) -> Iterator[str]:
    """Yield the lines of a binary stream, each ending in a line feed, and a long one in pieces."""
    data, line = io.BufferedReader(stream, _SAMPLE_BYTES), 1
    found = json.detect_encoding(data.peek()) if is_json else _detect(data.peek())["encoding"]
    encoding = "utf-8" if found in ("ascii", None) else str(found)  # A file that starts as ASCII may go on as UTF-8.
    if not encoding.lower().startswith("utf"):
        log.warning("%s: read as %s. If its characters come out wrong, save it as UTF-8.", name, encoding)
    with io.TextIOWrapper(data, encoding) as text:
        try:
            while piece := text.readline(_PIECE_CHARS):
                if "\0" in piece:
                    raise InputError(f"{name}, line {line}: holds a NUL character, so it is damaged or not text")
                line += piece.endswith("\n")
                yield piece
        except UnicodeDecodeError as error:
            line += error.object[: error.start].decode(error.encoding, "replace").count("\n")
            raise InputError(f"{name}, line {line}: not text in {text.encoding}; save the file as UTF-8") from None
