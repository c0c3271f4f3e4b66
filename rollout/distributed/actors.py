"""Ray's processes start with these classes, which import nothing of ours before devices and the path are set up."""

import contextlib
import faulthandler
import importlib
import os
import signal
import sys
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import Any


class Process:
    """A process holds one object, such as a learner rank, and calls its methods one at a time, in order."""

    def __init__(self, environment: dict[str, str], module: str) -> None:
        # The driver decides when to stop, so SIGTERM gets a handler that does nothing. A tool's process would inherit
        # a blocked signal, and `signal.signal` works only on the main thread, which an async actor does not run on.
        faulthandler.register(signal.SIGTERM, os.open(os.devnull, os.O_WRONLY), all_threads=False)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})
        os.environ.update(environment)
        root = Path(importlib.import_module("hybridlink").__path__[0]).parent
        sys.path.insert(0, str(root))  # Ray adds the user's folder, which may have a tools.py.
        with contextlib.suppress(Exception):  # `start` imports it again, and its error reaches the driver.
            importlib.import_module(module)

    def start(self, kind: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> None:
        self._held = kind(*arguments, **keywords)

    def call(self, method: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        return method(self._held, *arguments, **keywords)


class AsyncProcess(Process):
    """Ray runs this process's methods on an event loop, so calls are served while streams are open, in any order."""

    async def stream(self, method: Callable[..., AsyncIterator[Any]], /, *arguments: Any) -> AsyncIterator[Any]:
        async for item in method(self._held, *arguments):
            yield item
