"""What Ray's processes start with. It imports nothing else of ours: devices and the import path are set up first."""

import importlib
import os
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any


class Process:
    """Holds one object, such as a learner rank or a rollout worker, and calls its methods."""

    def prepare(self, environment: dict[str, str], module: str) -> None:
        # The driver decides when to stop. Unlike a blocked signal, a handler does not pass on to a tool's process.
        signal.signal(signal.SIGTERM, lambda *_: None)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})
        os.environ.update(environment)
        root = Path(importlib.import_module("hybridlink").__path__[0]).parent
        sys.path.insert(0, str(root))  # Ray adds the user's folder, which may have a tools.py
        importlib.import_module(module)

    def start(self, kind: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> None:
        self._held = kind(*arguments, **keywords)

    def call(self, method: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        return method(self._held, *arguments, **keywords)
