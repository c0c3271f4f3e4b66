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

_HOST = Path(__file__).with_name("function_host.py")
_LOAD_SECONDS = 600  # The file may load a model.


class FunctionWorkers:
    """Workers start as calls need them. If the file does not load, a call raises `ToolUnavailable`."""

    def __init__(
        self, file: str, name: str, timeout: float, processes: int, path: Path, is_reward: bool = False
    ) -> None:
        """`path` is the folder that the file's imports are looked for in first."""
        self._pool = Pool(functools.partial(_Worker, file, name, timeout, path, is_reward), processes)

    def parameters(self) -> dict[str, Any]:
        """Return the JSON schema of the function's arguments."""
        with self._pool.borrow() as worker:
            return worker.greeting["parameters"]

    def tool_schema(self) -> Schema:
        with self._pool.borrow() as worker:
            return worker.call(None, _LOAD_SECONDS)

    def call(self, arguments: dict[str, Any]) -> ToolResult:
        """Call the function. Raise `CallFailed` if the worker hangs or dies."""
        with self._pool.borrow() as worker:
            return ToolResult(*worker.call(arguments))


class _Worker:
    def __init__(self, file: str, name: str, timeout: float, path: Path, is_reward: bool) -> None:
        self._file, self._timeout = file, timeout
        self._command = [
            sys.executable,
            "-Pu",
            "-Xutf8",
            str(_HOST),
            file,
            name,
            str(path),
            str(math.ceil(timeout) + 5),
            str(is_reward),
        ]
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

    def call(self, arguments: dict[str, Any] | None, seconds: float | None = None) -> Any:
        if self._process.poll() is not None:  # It was killed while idle, which is no fault of this call.
            self.close()
            self._start()
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError):  # The missing reply will report it.
            self._process.stdin.write(json.dumps(arguments, default=str).encode() + b"\n")
            self._process.stdin.flush()
        return self._reply(seconds or self._timeout)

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
