"""Each process of a pool serves one call at a time, so a process that hangs or dies costs only that call."""

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Generic, Protocol, TypeVar


class Closable(Protocol):
    def close(self) -> None: ...


P = TypeVar("P", bound=Closable)


class Pool(Generic[P]):
    """The pool starts up to `size` processes as calls need them. They end when it is dropped, or at exit."""

    def __init__(self, start: Callable[[], P], size: int) -> None:
        self._start, self._places = start, threading.Semaphore(size)
        self._idle: list[P] = []
        self._all: list[P] = []
        weakref.finalize(self, _close_all, self._all)

    @contextmanager
    def borrow(self) -> Iterator[P]:
        """Lend a process. If the block raises, that process is closed and not used again."""
        with self._places:
            try:
                process = self._idle.pop()
            except IndexError:
                process = self._start()
                self._all.append(process)
            try:
                yield process
            except BaseException:
                self._all.remove(process)
                process.close()
                raise
            self._idle.append(process)


def _close_all(processes: list[P]) -> None:
    for process in list(processes):
        process.close()
