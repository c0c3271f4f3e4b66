"""This reader streams JSON rows one at a time: objects in sequence, as in JSONL, or the items of an array."""

import json
import re
from collections.abc import Iterator
from typing import Any

from hybridlink.data.io.rows import MAX_ROW_CHARS, QUESTION_COLUMNS, BadRow, Row, too_deep, too_long
from hybridlink.errors import InputError

_SPACE = re.compile(r"[\s\ufeff\x1a]*")  # Files that `cat` joined keep their byte-order marks.
# This matches `{"data": [{`, also after plain fields such as a version.
_WRAPPER = re.compile(
    rf'\{{\s*(?:"(?!(?i:{"|".join(QUESTION_COLUMNS)})")\w+"\s*:\s*(?:"[^"\\]*"|[\w.]+)\s*,\s*)*'
    r'"(?:data|rows|records|items|examples|problems|questions)"\s*:\s*(?=\[\s*\{)'
)
_CUT_TOKEN = 16  # An error this near the window's end may come from a cut token, such as `-Infin`.


class _Cursor:
    """A cursor runs the standard parser on a window of the text. Unlike a streaming parser, it knows the line."""

    def __init__(self, pieces: Iterator[str], path: str, window: int) -> None:
        self._pieces, self._path, self._window = pieces, path, window
        self._text, self._at, self._line = "", 0, 1
        self._decoder = json.JSONDecoder(object_pairs_hook=self._object)

    @property
    def where(self) -> str:
        return f"{self._path}, line {self._line}"

    def peek(self) -> str:
        """Return the next character that is not white space, or an empty string at the end."""
        while True:
            self.skip(_SPACE)
            if self._at < len(self._text) or not self._extend():
                return self._text[self._at : self._at + 1]

    def take(self, character: str) -> bool:
        found = self.peek() == character
        self._at += found
        return found

    def skip(self, pattern: re.Pattern[str]) -> bool:
        if match := pattern.match(self._text, self._at):
            self._advance(match.end())
        return bool(match)

    def row(self) -> Row:
        self.peek()
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                if error.pos > len(self._text) - _CUT_TOKEN or error.msg.startswith("Unterminated"):
                    if len(self._text) - self._at > MAX_ROW_CHARS:
                        raise too_long(self.where) from None
                    if self._extend():
                        continue
                raise self._invalid(error) from None
            except RecursionError:
                raise too_deep(self.where) from None
            except InputError:
                raise
            except ValueError:
                raise InputError(f"{self.where}: a number is too long; put it in quotes") from None
            if isinstance(value, int | float) and end > len(self._text) - _CUT_TOKEN and self._extend():
                continue
            if end - self._at > MAX_ROW_CHARS:
                raise too_long(self.where)
            row = Row(value, self.where)
            self._advance(end)
            return row

    def skip_row(self) -> None:
        """Go on to the next line that opens an object."""
        while (end := self._text.find("\n{", self._at)) < 0:
            self._advance(max(self._at, len(self._text) - 1))
            if not self._extend():
                end = len(self._text)
                break
        self._advance(end)

    def _invalid(self, error: json.JSONDecodeError) -> BadRow:
        line = self._line + self._text.count("\n", self._at, error.pos)
        found = self._text[error.pos : error.pos + 20].partition("\n")[0]
        place = (f", at {found!r}" if found else "") + (f", on line {line}" if line != self._line else "")
        return BadRow(
            f"{self.where}: not valid JSON ({error.msg.removesuffix(' at').removesuffix(' starting')}{place})"
        )

    def _object(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        values = dict(pairs)
        if len(values) < len(pairs) and (twice := [key for key, value in pairs if values[key] != value]):
            raise BadRow(f"{self.where}: the key {twice[0]!r} is given twice")
        return values

    def _advance(self, end: int) -> None:
        self._line += self._text.count("\n", self._at, end)
        self._at = end

    def _extend(self) -> bool:
        """Double the window, so that a long row is parsed only a few times."""
        parts, wanted = [], max(len(self._text) - self._at, self._window)
        for piece in self._pieces:
            parts.append(piece)
            if (wanted := wanted - len(piece)) < 0:
                break
        if parts:
            self._text, self._at = "".join([self._text[self._at :], *parts]), 0
        return bool(parts)


def json_rows(pieces: Iterator[str], path: str, window: int = 1 << 16) -> Iterator[Row | BadRow]:
    cursor = _Cursor(pieces, path, window)
    if cursor.peek() and ".jsonl" not in path.lower() and cursor.skip(_WRAPPER):
        yield from _array(cursor)
        while cursor.take(",") and cursor.row() and cursor.take(":"):
            if isinstance(cursor.row().values, list):
                raise InputError(f"{path}: holds several lists; save the one with the rows by itself")
        if not cursor.take("}") or cursor.peek():
            raise InputError(f"{cursor.where}: expected the file to end here; if each line is a row, name it .jsonl")
    while start := cursor.peek():
        try:
            yield from _array(cursor) if start == "[" else [cursor.row()]
        except BadRow as fault:
            if start == "[":  # Nothing shows where the array's next item starts.
                raise
            yield fault
            cursor.skip_row()
        cursor.take(",")


def _array(cursor: _Cursor) -> Iterator[Row]:
    cursor.take("[")
    while not cursor.take("]"):
        if not cursor.peek():
            raise InputError(f"{cursor.where}: not valid JSON (the file ends inside an array)")
        yield cursor.row()
        if not cursor.take(",") and cursor.peek() not in ("]", ""):
            raise InputError(f"{cursor.where}: not valid JSON (expected a comma)")
