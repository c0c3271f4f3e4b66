"""This module runs one call in a CPython sandbox: it reads the streams, keeps the time limit and builds the result."""

import json
import os
import selectors
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Protocol

from tools.base import ToolResult

_STARTED = b"\x02"  # The runner writes this just before the code runs.
_START_SECONDS = 120  # A container may have to be fetched.
_MAX_OUTPUT_BYTES = 4 << 20


class Process(Protocol):
    def wait(self, seconds: float) -> int | None:
        """Return the exit status, or None if the process still runs. Raise `OSError` if the sandbox broke."""

    def close(self) -> None:
        """End the process and all that it started."""


Start = Callable[[int, int, int], Process]  # It gets the descriptors of the runner's stdin, stdout and stderr.


def timed_out(printed: str, seconds: float) -> ToolResult:
    return ToolResult(f"{printed.strip()}\nTimeoutError: no result within {seconds:g} s".strip(), "timeout")


def run_call(start: Start, code: str, seconds: float) -> ToolResult:
    """The `seconds` count from when the code begins to run."""
    try:
        with ExitStack() as stack:
            with ExitStack() as theirs:
                source = theirs.enter_context(tempfile.TemporaryFile("w+"))
                json.dump(code, source)
                source.seek(0)
                stdout, stderr = _pipe(stack, theirs), _pipe(stack, theirs)
                process = start(source.fileno(), stdout[1], stderr[1])
                stack.callback(process.close)
            return _result(process, stdout[0], stderr[0], seconds)
    except OSError as error:
        return ToolResult(str(error), "failed")


def _pipe(readers: ExitStack, writers: ExitStack) -> tuple[int, int]:
    read, write = os.pipe()
    readers.callback(os.close, read)
    writers.callback(os.close, write)
    return read, write


def _result(process: Process, stdout: int, stderr: int, seconds: float) -> ToolResult:
    streams = {stdout: bytearray(), stderr: bytearray()}
    started, flooded, deadline = False, False, time.monotonic() + _START_SECONDS
    with selectors.DefaultSelector() as selector:
        for descriptor in streams:
            selector.register(descriptor, selectors.EVENT_READ)
        while selector.get_map() and not flooded and time.monotonic() < deadline:
            for key, _ in selector.select(deadline - time.monotonic()):
                if data := os.read(key.fd, 1 << 16):
                    streams[key.fd] += data
                else:
                    selector.unregister(key.fd)
            if not started and _STARTED in streams[stdout]:
                started, deadline = True, time.monotonic() + seconds
            flooded = sum(map(len, streams.values())) >= _MAX_OUTPUT_BYTES
    # A program may print any bytes, and the model should see the rest of them.
    printed, reason = (
        data.decode(errors="replace").strip() for data in (streams[stdout].partition(_STARTED)[2], streams[stderr])
    )
    if not started:
        return ToolResult(f"the sandbox did not start: {reason}", "failed")
    if flooded:
        return ToolResult(f"{printed}\nstopped: too much output".strip(), "error")
    status = process.wait(max(deadline - time.monotonic(), 0.1))
    if status is None:
        return timed_out(printed, seconds)
    if status == 0:
        return ToolResult(printed)
    return ToolResult(f"{printed}\n{reason or f'stopped with status {status}'}".strip(), "error")
