"""A call's process starts either as a new interpreter or as a fork of a warm one."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import threading
import weakref
from collections.abc import Sequence
from pathlib import Path

# Both sources become command-line arguments, which under some locales can only be ASCII.
_RUNNER = Path(__file__).with_name("runner.py").read_text("ascii")
_FORK_SERVER = Path(__file__).with_name("fork_server.py").read_text("ascii")
_PYTHON_FLAGS = ("-X", "utf8", "-u", "-c")
_END_SECONDS = 10


class NewProcess:
    def __init__(self, python: Sequence[str], environment: dict[str, str], limits: dict, *streams: int) -> None:
        stdin, stdout, stderr = streams
        command = [*python, *_PYTHON_FLAGS, _RUNNER, json.dumps(limits)]
        try:
            self._process = subprocess.Popen(
                command, stdin=stdin, stdout=stdout, stderr=stderr, env=environment, start_new_session=True
            )
        except OSError as error:
            raise OSError(f"cannot start {python[0]}: {error.strerror}") from None

    def wait(self, seconds: float) -> int | None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            return self._process.wait(seconds)
        return None

    def close(self) -> None:
        _kill(self._process)


class ForkedProcess:
    def __init__(self, supervisor: socket.socket) -> None:
        self._supervisor = supervisor

    def wait(self, seconds: float) -> int | None:
        self._supervisor.settimeout(seconds)
        try:
            status = self._supervisor.recv(1)
        except TimeoutError:
            return None
        if not status:
            raise OSError("the sandbox was killed")
        return status[0]

    def close(self) -> None:
        with self._supervisor, contextlib.suppress(OSError):
            self._supervisor.shutdown(socket.SHUT_WR)
            self.wait(_END_SECONDS)


class ForkServer:
    """A call starts the server if it is not running. It ends when this process closes its socket, or dies."""

    def __init__(self, python: Sequence[str], path: Sequence[str], preload: Sequence[str]) -> None:
        self._command = [*python, *_PYTHON_FLAGS, _FORK_SERVER, _RUNNER, json.dumps([path, preload])]
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None

    def fork(self, request: dict, *streams: int) -> ForkedProcess:
        ours, theirs = socket.socketpair()
        message = [json.dumps(request).encode()], [*streams, theirs.fileno()]
        with theirs, self._lock:
            if self._process is None:
                self._start()
            try:
                socket.send_fds(self._requests, *message)
            except ConnectionError:
                self._stop()
                self._start()
                socket.send_fds(self._requests, *message)
        return ForkedProcess(ours)

    def _start(self) -> None:
        self._requests, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            quiet = subprocess.DEVNULL
            self._process = subprocess.Popen(
                self._command, stdin=theirs.fileno(), stdout=quiet, stderr=quiet, env={}, start_new_session=True
            )
        self._stop = weakref.finalize(self, _stop_server, self._process, self._requests)


def _stop_server(process: subprocess.Popen[bytes], requests: socket.socket) -> None:
    requests.close()
    _kill(process)


def _kill(process: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
