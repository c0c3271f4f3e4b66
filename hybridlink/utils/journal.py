"""The results of a long job so far, kept beside its output until that is whole."""

import hashlib
import itertools
import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, TypeVar

from hybridlink import __version__
from hybridlink.utils.console import log
from hybridlink.utils.files import lock, naming

T = TypeVar("T")


class Journal:
    """A line for each item: a hash of it, of the settings and of the release, and its result."""

    def __init__(self, file: IO[bytes] | None, settings: Any) -> None:
        self._file, self._settings = file, _digest([__version__, settings])

    def results(
        self, items: Iterable[T], work: Callable[[Iterator[T]], Iterable[Any]], key: Callable[[T], Any] = repr
    ) -> Iterator[Any]:
        """A result in JSON for each item: the stored ones up to the first item that differs, then those of `work`."""
        if not (file := self._file):
            yield from work(iter(items))
            return
        marked = ((_digest([self._settings, key(item)]), item) for item in items)
        file.seek(0)
        for done, (mark, item) in enumerate(marked):
            start = file.tell()
            if stored := _stored(file.readline(), mark):
                yield stored[0]
                continue
            if done:
                log.info("Resuming: %d are done already", done)
            file.truncate(start)
            marks, rest = itertools.tee(itertools.chain([(mark, item)], marked))
            for result, (own, _) in zip(work(item for _, item in rest), marks, strict=True):
                file.write(json.dumps([own, result]).encode() + b"\n")
                file.flush()
                yield result


@contextmanager
def journal_of(out: Path | None, settings: Any) -> Iterator[Journal]:
    """Without an `out`, nothing is kept. The block writes `out`; unless it raises, the journal then goes."""
    if out is None:
        yield Journal(None, settings)
        return
    out.parent.mkdir(parents=True, exist_ok=True)
    path = out.with_name(f".{out.name}.journal")
    with naming(path), path.open("a+b") as file:
        lock(file, f"{out}: another process is writing it")
        try:
            yield Journal(file, settings)
        except BaseException:
            if not path.stat().st_size:
                path.unlink()
            raise
        path.unlink()


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, default=str).encode()).hexdigest()[:16]


def _stored(line: bytes, mark: str) -> list[Any]:
    """The line's result, in a list. It is empty if the line is another item's, or was cut short."""
    try:
        own, result = json.loads(line)
    except (ValueError, TypeError):
        return []
    return [result] if own == mark and line.endswith(b"\n") else []
