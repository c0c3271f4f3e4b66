"""CPython in a confined process: under bubblewrap, or under a command that the user names."""

import contextlib
import json
import math
import os
import secrets
import selectors
import shutil
import signal
import site
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tools.base import ToolResult
from tools.settings import PythonSettings

_RUNNER = Path(__file__).with_name("runner.py").read_text()
_STARTED = "\x02"
_MAX_OUTPUT_BYTES = 4 << 20
_SCRATCH_BYTES = 64 << 20
_SYSTEM_PATHS = ("/usr/bin", "/usr/lib", "/usr/lib64", "/usr/local/lib", "/bin", "/lib", "/lib64", "/etc/ld.so.cache")
_LAUNCHER_VARIABLES = ("PATH", "HOME", "DOCKER_HOST", "XDG_RUNTIME_DIR")


class Bubblewrap:
    """This interpreter and its installed packages, read-only, and nothing else of the machine."""

    name = "bubblewrap"

    def __init__(self, settings: PythonSettings) -> None:
        self._settings = settings
        self._root = os.geteuid() == 0
        self._packages = site.getsitepackages()
        self._command = self._build_command()

    def _build_command(self) -> list[str]:
        python = os.path.realpath(sys.executable)
        command = [shutil.which("bwrap") or "bwrap", "--die-with-parent", "--new-session", "--cap-drop", "ALL"]
        if self._root:
            # The kernel exempts root from the process limit even in a user namespace, so the runner changes uid.
            command += ["--unshare-ipc", "--unshare-pid", "--unshare-net", "--unshare-uts", "--unshare-cgroup-try"]
            command += ["--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID"]
        else:
            command += ["--unshare-all"]
        command += ["--proc", "/proc", "--dev", "/dev", "--remount-ro", "/dev"]
        command += ["--perms", "1777", "--size", str(_SCRATCH_BYTES), "--tmpfs", "/tmp", "--chdir", "/tmp"]
        libraries = os.path.realpath(Path(sys.base_prefix, "lib"))
        for path in (*_SYSTEM_PATHS, libraries, python, *self._packages):
            if os.path.exists(path):
                for parent in reversed(Path(path).parents[:-1]):
                    command += ["--dir", str(parent)]  # made here so that the changed uid may enter it
                command += ["--ro-bind", path, path]
        command += ["--remount-ro", "/", "--setenv", "LD_LIBRARY_PATH", libraries]
        return [*command, python, "-I", "-S"]

    def run(self, code: str) -> ToolResult:
        if not os.path.isabs(self._command[0]):
            return ToolResult("bwrap is not on the PATH", "failed")
        # The process limit counts per uid, so each call takes one that nothing else has.
        uid = (1 << 30) + secrets.randbelow(1 << 29) if self._root else 0
        limits = {"uid": uid, "processes": self._settings.max_processes, "path": self._packages}
        return _run(self._command, {}, limits, code, self._settings)


class CommandSandbox:
    """The user's own sandbox. Files, network and the number of processes are that command's to confine."""

    name = "command"

    def __init__(self, settings: PythonSettings) -> None:
        self._settings = settings

    def run(self, code: str) -> ToolResult:
        environment = {name: os.environ[name] for name in _LAUNCHER_VARIABLES if name in os.environ}
        limits = {"uid": 0, "processes": 0, "path": []}
        return _run(list(self._settings.command), environment, limits, code, self._settings)


def _run(
    python: list[str], environment: dict[str, str], limits: dict, code: str, settings: PythonSettings
) -> ToolResult:
    limits = {**limits, "memory": settings.memory_mb << 20, "seconds": math.ceil(settings.timeout) + 1}
    with tempfile.TemporaryFile() as source:
        source.write(code.encode(errors="replace"))
        source.seek(0)
        try:
            process = subprocess.Popen(
                [*python, "-X", "utf8", "-u", "-c", _RUNNER, json.dumps(limits)],
                stdin=source,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                env=environment,
                start_new_session=True,
            )
        except OSError as error:
            return ToolResult(f"cannot start {python[0]}: {error.strerror}", "failed")
    with process:
        try:
            out, err = _collect(process, time.monotonic() + settings.timeout)
        except subprocess.TimeoutExpired:
            return ToolResult(f"TimeoutError: no result within {settings.timeout:g} s", "timeout")
        finally:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
    if _STARTED not in out:
        return ToolResult(f"the sandbox did not start: {err.strip()}", "failed")
    out = out.partition(_STARTED)[2].strip()
    if process.returncode == 0:
        return ToolResult(out)
    reason = err.strip() or f"stopped with status {process.returncode}"
    return ToolResult(f"{out}\n{reason}".strip(), "error")


def _collect(process: subprocess.Popen[bytes], deadline: float) -> tuple[str, str]:
    """Read stdout and stderr until the process ends, or floods them."""
    assert process.stdout and process.stderr
    streams = {process.stdout.fileno(): bytearray(), process.stderr.fileno(): bytearray()}
    with selectors.DefaultSelector() as selector:
        for descriptor in streams:
            selector.register(descriptor, selectors.EVENT_READ)
        while selector.get_map() and sum(map(len, streams.values())) < _MAX_OUTPUT_BYTES:
            if time.monotonic() >= deadline:
                raise subprocess.TimeoutExpired(process.args, 0)
            for key, _ in selector.select(deadline - time.monotonic()):
                if data := os.read(key.fd, 1 << 16):
                    streams[key.fd] += data
                else:
                    selector.unregister(key.fd)
        flooded = bool(selector.get_map())
    out, err = (stream.decode(errors="replace") for stream in streams.values())
    if flooded:
        return out, "stopped: too much output"
    process.wait(max(deadline - time.monotonic(), 0.1))
    return out, err
