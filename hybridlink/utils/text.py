"""Bytes that a user saved, as text: UTF-8, UTF-16, or the Windows-1252 that Excel writes."""

import codecs
import functools
import io
import itertools
from collections.abc import Iterator
from typing import IO

import chardet

from hybridlink.errors import InputError
from hybridlink.utils.console import log

_BLOCK = 1 << 16
# With more to choose from, chardet takes a short file's é or € for a letter of another code page.
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")
_NOT_TEXT = "not text in UTF-8, UTF-16 or Windows-1252; save it as UTF-8"


def read_text(stream: IO[bytes], name: object) -> str:
    return "".join(text_pieces(stream, name))


def text_pieces(stream: IO[bytes], name: object) -> Iterator[str]:
    """Pieces of bounded size, in which every kind of line end is a line feed. `name` is for messages."""
    newlines, line = io.IncrementalNewlineDecoder(None, translate=True), 1
    try:
        for piece in map(newlines.decode, _decoded(stream, name)):
            line += piece.count("\n")
            yield piece
    except UnicodeDecodeError as error:
        line += error.object[: error.start].decode(error.encoding).count("\n")
        raise InputError(f"{name}, line {line}: {_NOT_TEXT}") from None
    yield newlines.decode("", final=True)


def _decoded(stream: IO[bytes], name: object) -> Iterator[str]:
    """chardet's sample starts where plain ASCII ends, which may be gigabytes in: before that there is no evidence."""
    blocks = iter(functools.partial(stream.read, _BLOCK), b"")
    for block in blocks:
        if block.isascii() and 0 not in block:
            yield block.decode()
            continue
        sample = block + next(blocks, b"")  # the block may end inside its only such character
        encoding = chardet.detect(sample, include_encodings=_ENCODINGS, no_match_encoding=None)["encoding"]
        if not encoding:
            raise InputError(f"{name}: {_NOT_TEXT}")
        if encoding == "Windows-1252":
            log.warning("%s: read as Windows-1252. If its characters come out wrong, save it as UTF-8.", name)
        yield from codecs.iterdecode(itertools.chain([sample], blocks), encoding)
