"""An asyncio event loop that synchronous code, notebooks and other event loops can all run coroutines on."""

import asyncio
import itertools
import sys
import threading
import weakref
from collections.abc import Callable, Coroutine, Generator, Iterable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")


class EventLoop:
    """A synchronous caller runs the loop on its own thread. The loop gets a thread when a caller cannot do that.

    Staying on the caller's thread keeps torch to one OpenMP thread pool, and lets Ctrl-C and profilers reach the work.
    """

    def __init__(self, name: str, on_thread_start: Callable[[], None] = lambda: None) -> None:
        self._loop = asyncio.new_event_loop()
        self._running = threading.Lock()  # The thread that runs the loop holds this lock.
        self._not_started = threading.Lock()
        arguments = self._loop, self._running, on_thread_start
        self._thread = threading.Thread(target=_run_forever, args=arguments, name=name, daemon=True)
        weakref.finalize(self, _shut_down, self._loop, self._thread).atexit = False

    def submit(self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        """Start a coroutine on the loop's own thread. Cancelling the future cancels the coroutine."""
        if self._not_started.acquire(blocking=False):
            self._thread.start()
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    async def call(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Await a coroutine that runs on the loop's own thread, from another event loop."""
        return await asyncio.wrap_future(self.submit(coroutine))

    def run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Run a coroutine to its end and return its result. An interrupt cancels it."""
        current = _running_loop()
        if current is self._loop:
            coroutine.close()
            raise RuntimeError("a coroutine on this event loop must await its work, and cannot block on it")
        if current or not self._running.acquire(blocking=False):
            future = self.submit(coroutine)
            try:
                return future.result()
            finally:
                future.cancel()
        task = self._loop.create_task(coroutine)
        try:
            return self._loop.run_until_complete(task)
        finally:
            try:
                if not task.done():
                    self._loop.run_until_complete(_cancel(task))
            finally:
                self._running.release()

    def stream(self, produce: Callable[[Callable[[T], None]], Coroutine[Any, Any, R]]) -> Generator[T, None, R]:
        """Run `produce(emit)`, yield whatever it emits, and return its result. Closing the generator cancels it."""
        queue: asyncio.Queue[Any] = asyncio.Queue()

        async def start() -> asyncio.Task[R]:
            task = asyncio.create_task(produce(queue.put_nowait))
            task.add_done_callback(queue.put_nowait)
            return task

        async def drain() -> list[Any]:
            return [await queue.get(), *(queue.get_nowait() for _ in range(queue.qsize()))]

        task = self.run(start())
        try:
            while True:
                for item in self.run(drain()):
                    if item is task:
                        return task.result()
                    yield item
        finally:
            if not sys.is_finalizing():
                self.run(_cancel(task))


async def run_bounded(
    coroutines: Iterable[Coroutine[Any, Any, T]], limit: int, emit: Callable[[tuple[int, T]], None]
) -> None:
    """Start coroutines in order, `limit` at a time, and emit each one's index and result as it finishes.

    After a failure no more are started. Those under way finish, and then the first error is raised.
    """
    source, errors = enumerate(coroutines), list[Exception]()

    async def work(first: tuple[int, Coroutine[Any, Any, T]]) -> None:
        try:
            for index, coroutine in itertools.chain([first], source):
                emit((index, await coroutine))
                if errors:
                    return
        except Exception as error:
            errors.append(error)

    tasks = []
    try:
        for first in itertools.islice(source, limit):
            tasks.append(asyncio.create_task(work(first)))
    except Exception as error:
        errors.append(error)
    await asyncio.gather(*tasks, return_exceptions=True)  # A cancelled gather still waits for every task to clean up.
    for task in tasks:
        task.result()
    if errors:
        raise errors[0]


async def _cancel(task: asyncio.Task[Any]) -> None:
    task.cancel()
    await asyncio.gather(task, return_exceptions=True)


def _running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None


def _run_forever(loop: asyncio.AbstractEventLoop, running: threading.Lock, on_start: Callable[[], None]) -> None:
    with running:
        on_start()
        loop.run_forever()
        loop.close()


def _shut_down(loop: asyncio.AbstractEventLoop, thread: threading.Thread) -> None:
    if thread.is_alive():
        loop.call_soon_threadsafe(loop.stop)
    else:
        loop.close()
