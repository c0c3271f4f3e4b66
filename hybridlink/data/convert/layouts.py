"""This module picks the output format of a file and the converter of each row, and runs the converters."""

import contextlib
import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from hybridlink.data.conversion import Converter, Record, Unusable
from hybridlink.data.convert import arithmetic, chats
from hybridlink.data.convert.multihop import from_multihop
from hybridlink.data.convert.solution import SOLUTION_COLUMNS, from_alpaca, from_solution, is_solution, read_alpaca
from hybridlink.data.io.rows import BadRow, Row
from hybridlink.data.toolbox import build_tools
from hybridlink.data.trajectories import is_trajectory
from hybridlink.errors import InputError
from hybridlink.markup import FormatName
from hybridlink.utils.console import log
from hybridlink.utils.threads import in_order
from tools.settings import ToolSettings

LAYOUTS = ("mawps", "gsm8k", "multihop", "messages", "sharegpt", "alpaca", "solution")
_READERS = {"messages": chats.read_chat, "sharegpt": chats.read_chat, "alpaca": read_alpaca}
_FIRST_ROWS = 64  # This many rows decide the format.


@dataclass(frozen=True)
class Options:
    tools: ToolSettings
    tool_names: Mapping[str, str]
    keep_unsupported: bool


class Dropped(NamedTuple):
    reason: str
    where: str
    malformed: bool = False  # If it is set, `reason` is the whole error, with its place.


def _converter(layout: str, options: Options, form: FormatName) -> Converter:
    if form == "chat":
        return functools.partial(chats.in_chat_format, tool_names=options.tool_names, read=_READERS[layout])
    if layout in ("mawps", "gsm8k"):
        (python,) = build_tools(["python"], options.tools)
        return functools.partial(arithmetic.from_mawps if layout == "mawps" else arithmetic.from_gsm8k, python=python)
    if layout == "multihop":
        (search,) = build_tools(["search"], options.tools)
        return functools.partial(from_multihop, search=search, keep_unsupported=options.keep_unsupported)
    convert = {"alpaca": from_alpaca, "solution": from_solution}.get(layout, chats.from_chat)
    return functools.partial(convert, tool_names=options.tool_names)


def detect_format(rows: Iterator[Row | BadRow], layout: str | None) -> tuple[FormatName, Iterator[Row | BadRow]]:
    """Choose the chat format if the first rows are chats and over a tenth of them do not fit the paper's.

    The rows are returned too, since some of them have been read.
    """
    first, fits = [], []
    for row in itertools.islice(rows, _FIRST_ROWS):
        first.append(row)
        with contextlib.suppress(InputError, Unusable):  # The conversion will report this row.
            if isinstance(row, Row):
                if (name := layout or detect_layout(row)) not in _READERS:
                    return "paper", itertools.chain(first, rows)
                fits.append((name == "alpaca" and is_solution(row)) or chats.fits_paper_format(_READERS[name](row)))
    if (unfit := fits.count(False)) <= len(fits) / 10:
        return "paper", itertools.chain(first, rows)
    message = "Writing the chat format, as %d of the first %d rows do not lead from a question to a boxed answer."
    log.info(message, unfit, len(fits))
    return "chat", itertools.chain(first, rows)


def detect_layout(row: Row) -> str:
    if is_trajectory(row):
        raise InputError(f"{row.where}: this is a trajectory already")
    if row.first("equation", "equation_infix"):
        return "mawps"
    if row.first(*chats.MESSAGE_COLUMNS):
        return "messages"
    if row.first("supporting_facts", "paragraphs"):
        return "multihop"
    if "####" in str(row.first("answer")):
        return "gsm8k"
    row.require("trace to convert", "messages", "conversations", "supporting_facts", *SOLUTION_COLUMNS)
    return "alpaca" if row.first("instruction") else "solution"


def convert_rows(
    rows: Iterable[tuple[int, Row | BadRow]], layout: str | None, options: Options, form: FormatName = "paper"
) -> Iterator[Record | Dropped]:
    """Convert rows on several threads. Each row comes with its number in the file."""
    converter = functools.cache(lambda name: _converter(name, options, form))  # A tool starts only if a row needs it.

    def prepare(index: int, row: Row | BadRow) -> Callable[[], Record | Dropped]:
        try:
            if isinstance(row, BadRow):
                raise row
            name = layout or detect_layout(row)
            if form == "chat" and name not in _READERS:
                raise InputError(f"{row.where}: --format {form} is written from messages, and this is a {name} row")
        except InputError as error:
            return functools.partial(Dropped, str(error), "", malformed=True)
        return functools.partial(_convert, converter(name), row, index)

    return in_order(operator.call, itertools.starmap(prepare, rows))


def _convert(convert: Converter, row: Row, index: int) -> Record | Dropped:
    try:
        return convert(row, index)
    except Unusable as reason:
        return Dropped(str(reason), row.where)
    except InputError as error:
        if not str(error).startswith(row.where):  # A tool or a setting is at fault, so every row would fail.
            raise
        return Dropped(str(error), row.where, malformed=True)
