"""A function in the user's file, run in processes of its own: only a process can be stopped whatever it is doing."""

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

from tools.base import CallFailed, ToolResult, ToolUnavailable
from tools.output import hide_secrets
from tools.pool import Pool

_HOST = Path(__file__).with_name("function_host.py")
_LOAD_SECONDS = 600  # the file may load a model


class HostedFunction:
    def __init__(self, reference: str, timeout: float, processes: int = 1) -> None:
        self.file, _, self.name = reference.rpartition(":")
        self._pool = Pool(functools.partial(_Host, self.file, self.name, timeout), processes)
        with self._pool.borrow() as host:
            self.doc: str = host.greeting["doc"]
            self.schema: dict[str, Any] = host.greeting["schema"]

    def __call__(self, arguments: dict[str, Any]) -> ToolResult:
        try:
            with self._pool.borrow() as host:
                text, status = host.call(arguments)
        except (CallFailed, ToolUnavailable) as error:
            return ToolResult(str(error), "failed")
        return ToolResult(hide_secrets(text), status)


class _Host:
    def __init__(self, file: str, name: str, timeout: float) -> None:
        if not os.path.isfile(file):
            raise ToolUnavailable(f"{file}: no such file")
        self._timeout = timeout
        command = [sys.executable, "-P", "-u", str(_HOST), file, name, str(math.ceil(timeout) + 5)]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True)
        try:
            self.greeting = self._reply(_LOAD_SECONDS)
            if "error" in self.greeting:
                raise ToolUnavailable(hide_secrets(self.greeting["error"]))
        except BaseException as error:
            self.close()
            raise ToolUnavailable(f"{file} did not load: {error}") if isinstance(error, CallFailed) else error from None

    def call(self, arguments: dict[str, Any]) -> Any:
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError):  # the missing reply will say so
            self._process.stdin.write(json.dumps(arguments).encode() + b"\n")
            self._process.stdin.flush()
        return self._reply(self._timeout)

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
