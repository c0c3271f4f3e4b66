"""The converters share these types, and an ordered map on threads."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from hybridlink.data.io.rows import Row

T = TypeVar("T")
R = TypeVar("R")

Record = dict[str, Any]
Converter = Callable[[Row, int], Record]  # A converter takes a row and its number.

_THREADS = 4
_AHEAD = 32  # At most this many items are in memory.


class Unusable(Exception):
    """A row is well formed, but no trajectory can come of it. Rows are counted by this message."""


def in_order(function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """Map on several threads and keep the order. `Executor.map` would read all the items first."""
    waiting: deque[Future[R]] = deque()
    pool = ThreadPoolExecutor(_THREADS)
    try:
        for item in items:
            waiting.append(pool.submit(function, item))
            if len(waiting) == _AHEAD:
                yield waiting.popleft().result()
        yield from (future.result() for future in waiting)
    finally:
        pool.shutdown(cancel_futures=True)
