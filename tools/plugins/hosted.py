"""A function of a file runs in worker processes, because only a process can be stopped whatever it is doing.

Users' tools, users' rewards and Math-Verify all run this way.
"""

import contextlib
import functools
import json
import math
import os
import selectors
import signal
import subprocess
import sys
from pathlib import Path
from typing import Any

from tools.base import CallFailed, Schema, ToolResult, ToolUnavailable
from tools.output import hide_secrets
from tools.pool import Pool

_HOST = Path(__file__).parents[1] / "function_host.py"
_LOAD_SECONDS = 600  # The file may load a model.


class HostedFunction:
    """Workers start when they are first needed. If the file does not load, that raises `ToolUnavailable`."""

    def __init__(
        self, reference: str, timeout: float, processes: int = 1, is_reward: bool = False, path: Path | None = None
    ) -> None:
        """`reference` is FILE.py:NAME. Its imports are first looked for in `path`, by default the file's folder."""
        self.file, _, self.name = reference.rpartition(":")
        arguments = [self.file, self.name, path or Path(self.file).parent, math.ceil(timeout) + 5, is_reward]
        command = [sys.executable, "-Pu", "-Xutf8", str(_HOST), *map(str, arguments)]
        self._pool, self._timeout = Pool(functools.partial(_Worker, self.file, command), processes), timeout

    @functools.cached_property
    def schema(self) -> dict[str, Any]:
        """This is the JSON schema of the function's arguments."""
        with self._pool.borrow() as worker:
            return worker.greeting["parameters"]

    def tool_schema(self) -> Schema:
        with self._pool.borrow() as worker:
            return worker.call(None, _LOAD_SECONDS)

    def call(self, arguments: dict[str, Any]) -> ToolResult:
        """Call the function. Raise `CallFailed` if the worker hangs or dies."""
        with self._pool.borrow() as worker:
            text, status = worker.call(arguments, self._timeout)
        return ToolResult(hide_secrets(text), status)

    def __call__(self, arguments: dict[str, Any]) -> ToolResult:
        try:
            return self.call(arguments)
        except (CallFailed, ToolUnavailable) as error:
            return ToolResult(str(error), "failed")


class _Worker:
    def __init__(self, file: str, command: list[str]) -> None:
        self._file, self._command = file, command
        self._start()

    def _start(self) -> None:
        if not os.path.isfile(file := self._file):
            raise ToolUnavailable(f"{file}: no such file")
        self._process = subprocess.Popen(
            self._command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
        )
        try:
            self.greeting = self._reply(_LOAD_SECONDS)
            if "error" in self.greeting:
                raise ToolUnavailable(hide_secrets(self.greeting["error"]))
        except BaseException as error:
            self.close()
            raise ToolUnavailable(f"{file} did not load: {error}") if isinstance(error, CallFailed) else error from None

    def call(self, arguments: dict[str, Any] | None, seconds: float) -> Any:
        if self._process.poll() is not None:  # It was killed while idle, which is no fault of this call.
            self.close()
            self._start()
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError):  # The missing reply will report it.
            self._process.stdin.write(json.dumps(arguments, default=str).encode() + b"\n")
            self._process.stdin.flush()
        return self._reply(seconds)

    def close(self) -> None:
        with contextlib.suppress(OSError), self._process:
            os.killpg(self._process.pid, signal.SIGKILL)

    def _reply(self, seconds: float) -> Any:
        assert self._process.stdout
        with selectors.DefaultSelector() as selector:
            selector.register(self._process.stdout, selectors.EVENT_READ)
            if not selector.select(seconds):
                raise CallFailed(f"no result within {seconds:g} s")
        line = self._process.stdout.readline()
        if not line.endswith(b"\n"):
            raise CallFailed("its process ended")
        return json.loads(line)
