"""This module maps a function over a stream on several threads."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def in_order(function: Callable[[T], R], items: Iterable[T], threads: int = 4, ahead: int = 32) -> Iterator[R]:
    """Yield the results in order, with at most `ahead` items in memory. `Executor.map` would read all of them first.

    If reading an item fails, the results of those before it are yielded first.
    """
    waiting: deque[Future[R]] = deque()
    pool = ThreadPoolExecutor(threads)

    def submitted() -> Iterator[Future[R]]:
        try:
            for item in items:
                yield pool.submit(function, item)
        except Exception as error:
            failed: Future[R] = Future()
            failed.set_exception(error)
            yield failed

    try:
        for future in submitted():
            waiting.append(future)
            if len(waiting) == ahead:
                yield waiting.popleft().result()
        yield from (future.result() for future in waiting)
    finally:
        pool.shutdown(cancel_futures=True)
