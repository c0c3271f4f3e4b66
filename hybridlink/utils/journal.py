"""A journal keeps the finished results of a long job beside its output, so that no restart repeats or loses them."""

import itertools
import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, TypeVar

from hybridlink import __version__
from hybridlink.utils.console import log
from hybridlink.utils.digests import value_digest
from hybridlink.utils.files import lock, naming

T = TypeVar("T")


class Journal:
    """Each line holds a result, under a hash of its item, the settings and the version. Lines are only added."""

    def __init__(self, file: IO[bytes] | None, settings: Any) -> None:
        self._file, self._settings = file, value_digest([__version__, settings])
        self._offsets = _index(file) if file else {}
        self.unused = set(self._offsets)

    def results(
        self, items: Iterable[T], work: Callable[[Iterator[T]], Iterable[Any]], key: Callable[[T], Any] = repr
    ) -> Iterator[Any]:
        """Yield a JSON result for each item, in order. `work` gets only the items that have no stored result."""
        if not (file := self._file):
            yield from work(iter(items))
            return
        marked = ((value_digest([self._settings, key(item)]), item) for item in items)
        for done, first in enumerate(marked):
            if first[0] in self._offsets:
                yield self._stored(file, first[0])
                continue
            if done:
                log.info("Resuming: %d are done already", done)
            ahead, behind = itertools.tee(itertools.chain([first], marked))
            fresh = iter(work(item for mark, item in ahead if mark not in self._offsets))
            for mark, _ in behind:
                if mark in self._offsets:
                    yield self._stored(file, mark)
                    continue
                result = next(fresh)
                file.write(json.dumps([mark, result]).encode() + b"\n")
                file.flush()
                yield result
            next(fresh, None)  # This lets `work` run to its end.

    def _stored(self, file: IO[bytes], mark: str) -> Any:
        self.unused.discard(mark)
        file.seek(self._offsets[mark])
        return json.loads(file.readline())[1]


@contextmanager
def journal_of(out: Path | None, settings: Any, keep: bool = False) -> Iterator[Journal]:
    """Open the journal of `out`, which the block writes. Without an `out`, nothing is stored.

    The journal is deleted only when the block succeeds and has used every line, so that `out` holds all of its work.
    With `keep` it always stays, which suits samples that were costly and can be used in other ways.
    """
    if out is None:
        yield Journal(None, settings)
        return
    out.parent.mkdir(parents=True, exist_ok=True)
    path = out.with_name(f".{out.name}.journal")
    with naming(path), path.open("a+b") as file:
        lock(file, f"{out}: another process is writing it")
        journal, spent = Journal(file, settings), False
        try:
            yield journal
            spent = not (keep or journal.unused)
        finally:
            if spent or not path.stat().st_size:
                path.unlink()


def _index(file: IO[bytes]) -> dict[str, int]:
    """Map each hash to the offset of its line. A last line that a crash cut short is removed."""
    offsets, start = {}, file.seek(0)
    for line in file:
        if not line.endswith(b"\n"):
            break
        try:
            mark, _ = json.loads(line)
            offsets[mark] = start
        except (ValueError, TypeError):
            pass  # The item of a damaged line is worked on again.
        start += len(line)
    file.truncate(start)
    return offsets
