"""Every command logs, shows its progress and reports its errors through this module."""

import argparse
import io
import logging
import os
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import NoReturn

from tqdm import tqdm

from hybridlink.errors import InputError, RunStopped
from tools.base import ToolUnavailable

log = logging.getLogger("hybridlink")

Command = Callable[[argparse.ArgumentParser, list[str]], None]


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see `{self.prog} --help`)")


def run_command(command: Command, name: str, argv: Sequence[str], only_prints: bool = False) -> NoReturn:
    """Run a command and exit. If its reader leaves, as `head` does, only a command that `only_prints` has succeeded."""
    if not log.handlers:
        log.addHandler(logging.StreamHandler())
        log.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.ERROR)
        log.propagate = False
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A model may write characters that the locale lacks.
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        command(_Parser(prog=name, description=command.__doc__, allow_abbrev=False), [*map(_dashed, argv)])
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Otherwise the flush at exit would fail too.
        if not only_prints:
            sys.exit(f"error: {name} stopped before its end, as the reader of its output had left")
    except (InputError, RunStopped, ToolUnavailable, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
    sys.exit(0)


def _dashed(word: str) -> str:
    name, equals, value = word.partition("=")
    return name.replace("_", "-") + equals + value if word.startswith("--") else word


def positive(text: str) -> int:
    if not text.isdigit() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, got {text!r}")
    return int(text)


def progress(label: str, total: int, items: Iterable | None = None, done: int = 0, show: bool = True) -> tqdm:
    """Return a progress bar with the time left. A log file gets a line every half minute."""
    interval = 0.2 if sys.stderr.isatty() else 30
    return tqdm(items, label, total, initial=done, mininterval=interval, maxinterval=60, smoothing=0, disable=not show)


def counting(label: str, items: Iterable) -> tqdm:
    """Show a count of the rows so far, where their number is not known in advance."""
    return tqdm(items, label, unit=" rows", delay=2, mininterval=0.2 if sys.stderr.isatty() else 30)


def printable(text: str) -> str:
    """Escape the control characters with which a model's or a tool's text could steer a terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: ascii(match[0])[1:-1], text)
