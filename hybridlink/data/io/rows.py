"""Every data file is read into `Row`s, which are limited in size and depth."""

import ast
import json
import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from hybridlink.errors import InputError, suggest
from hybridlink.utils.console import log

MAX_ROW_CHARS = 16 << 20
MAX_DEPTH = 64  # Lists and objects may be nested this deep.
MAX_UNUSABLE = 0.1  # Above this share of bad rows, the file itself is taken to be wrong.

QUESTION_COLUMNS = ("question_concat", "question_text", "question", "problem", "query", "prompt", "instruction")

Decimals = Literal["auto", "point", "comma"]  # The user says this of a table's numbers.
DecimalMark = Literal["point", "comma", "guessed point", "guessed comma", "unknown"]

# JSON takes the start of a LaTeX command after a single backslash for an escape. A line feed is too common to tell.
_LOST_COMMAND = re.compile(
    r"(?:\x08(?:oxed|egin|eta|inom|ar|f|[mi][a-z]{1,3})|\f(?:rac|orall|box)|\t(?:imes|heta|frac|riangle)|\right)"
    r"(?![A-Za-z])|\text[a-z]{0,2}\{"
)
_noticed: set[tuple[str, str]] = set()


class BadRow(InputError):
    """One row is at fault, and those after it can still be read."""


@dataclass(frozen=True)
class Row:
    values: dict[str, Any]  # The keys are the column names in lower case.
    where: str  # Messages name this file and line.
    # The user mapped these columns, so no other column stands in for them. A set's repr would vary between runs.
    mapped: frozenset[str] = field(default=frozenset(), repr=False)
    decimal_mark: DecimalMark | None = None  # Only a table has a decimal mark.
    padded: bool = field(default=False, repr=False)  # Arrow gave each object the keys of all the others, as nulls.
    # The keys are the file's own names.
    given: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False)

    @property
    def columns(self) -> dict[str, Any]:
        """Users' code gets the columns as the file spells them, and under the names that they are mapped to."""
        return {str(key): value for key, value in self.given.items()} | {key: self.values[key] for key in self.mapped}

    def first(self, *columns: str) -> Any:
        """Return the value of the first of `columns` that is filled in, or None."""
        chosen = [column for column in columns if column in self.mapped] or columns
        return next((value for column in chosen if _filled(value := self.values.get(column))), None)

    def require(self, what: str, *columns: str) -> Any:
        if (value := self.first(*columns)) is None:
            found = ", ".join(key for key, value in self.values.items() if _filled(value))[:300] or "nothing"
            looked = "the column mapped to it" if self.mapped & {*columns} else ", ".join(dict.fromkeys(columns))
            raise InputError(f"{self.where}: no {what}; looked in {looked}, and the row has {found}")
        return value

    def nested(self, *columns: str) -> Any:
        """Return the first filled column as a list or an object, which a table holds as text and Arrow pads."""
        value = self.first(*columns)
        return unpack(_without_nulls(value) if self.padded else value)

    def renamed(self, columns: Mapping[str, str]) -> "Row":
        """Add mapped columns. `columns` leads from our names to the file's, in which a dot goes one level down."""
        chosen = {column_name(ours): self._look_up(column_name(theirs)) for ours, theirs in columns.items()}
        return replace(self, values=self.values | chosen, mapped=frozenset(chosen))

    def _look_up(self, path: str) -> Any:
        value: Any = self.values
        for key in [path] if path in self.values else path.split("."):
            value = unpack(value)
            entries = value.items() if isinstance(value, Mapping) else enumerate(value if type(value) is list else [])
            inner = {column_name(name): item for name, item in entries}
            if key not in inner:
                hint = f"; {suggest(key, inner)}" if inner else ""
                raise BadRow(f"{self.where}: the column mapping names {path!r}, which is not there{hint}")
            value = inner[key]
        return value


def make_row(values: Any, where: str, decimal_mark: DecimalMark | None = None, padded: bool = False) -> Row:
    if not isinstance(values, Mapping):
        raise BadRow(f"{where}: expected an object with named fields, found {type(values).__name__}")
    for text in _texts(values, where):
        check_backslashes(text, where)
    named: dict[str, Any] = {}
    for key, value in values.items():
        name = column_name(key)
        if _filled(named.get(name)) and _filled(value) and named[name] != value:
            raise BadRow(f"{where}: two columns are called {name!r}")
        named[name] = value if _filled(value) else named.get(name, value)
    padded = padded or _has_null_parameter(named.get("tools"))
    return Row(named, where, decimal_mark=decimal_mark, padded=padded, given=values)


def column_name(name: object) -> str:
    return "_".join(str(name).replace("\ufeff", "").lower().split())


def unpack(value: Any) -> Any:
    """Parse text that spells a list or an object, in JSON or as pandas writes it. Return any other value as it is."""
    if not (isinstance(value, str) and value.lstrip()[:1] in ("[", "{")):
        return value
    for parse in (json.loads, _python_literal):
        try:
            _texts({"": (parsed := parse(value.strip()))}, "")
            return parsed if isinstance(parsed, list | dict) else value
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    return value


def notice(where: str, doubt: str) -> None:
    """Warn of something that may have been misread, at the first row of each file that has it."""
    if (key := (where.rpartition(", ")[0], doubt)) not in _noticed:
        _noticed.add(key)
        log.warning("%s: %s.", where, doubt)


def with_backslashes(text: str) -> str:
    """Restore the LaTeX commands that `check_backslashes` would refuse."""
    return _LOST_COMMAND.sub(lambda lost: json.dumps(lost[0])[1:-1], text)


def check_backslashes(text: str, where: str) -> None:
    if lost := _LOST_COMMAND.search(text):
        command = json.dumps(lost[0]).strip('"{')
        raise BadRow(f"{where}: the LaTeX {command} has become a control character; in JSON, write \\{command}")


def too_long(where: str) -> InputError:
    return InputError(f"{where}: the row is longer than the limit of {MAX_ROW_CHARS:,} characters")


def too_deep(where: str) -> InputError:
    return InputError(f"{where}: nested too deeply; the limit is {MAX_DEPTH} levels")


def _without_nulls(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [*map(_without_nulls, value)] if isinstance(value, list) else value


def _has_null_parameter(tools: Any) -> bool:
    """No valid schema has a null parameter, so it shows that this JSON was written from an Arrow table."""
    if isinstance(tools, Mapping) and isinstance(properties := tools.get("properties"), Mapping):
        return None in properties.values()
    parts = tools.values() if isinstance(tools, Mapping) else tools if isinstance(tools, list) else ()
    return any(map(_has_null_parameter, parts))


def _python_literal(text: str) -> Any:
    if re.search(r"""['"]\s+['"]""", text):  # NumPy prints no commas, and Python would join such strings into one.
        text = re.sub(r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")(\s+(?=['"]))?""", _with_comma, text)
    with warnings.catch_warnings(action="ignore"):
        return ast.literal_eval(text)


def _with_comma(string: re.Match[str]) -> str:
    return string[1] + (", " if string[2] else "")


def _filled(value: Any) -> bool:
    return bool(value.strip()) if isinstance(value, str) else value is not None and value != []


def _texts(values: Mapping, where: str) -> list[str]:
    """Return a row's strings at every depth. A row that is too long or too deep is an error."""
    level: list[Any] = [values]
    texts: list[str] = []
    for _ in range(MAX_DEPTH + 1):
        texts += [value for value in level if isinstance(value, str)]
        containers = [value for value in level if isinstance(value, Mapping | list)]
        if sum(map(len, texts)) > MAX_ROW_CHARS:
            raise too_long(where)
        if not containers:
            return texts
        level = [item for value in containers for item in (value.values() if isinstance(value, Mapping) else value)]
    raise too_deep(where)
