"""These sandboxes run CPython in a confined process: under bubblewrap, or under a command that the user names."""

import functools
import logging
import math
import os
import secrets
import shutil
import site
import sys
import threading
from pathlib import Path

from tools.base import ToolResult
from tools.sandbox.call import Start, run_call
from tools.sandbox.launch import ForkServer, NewProcess
from tools.settings import PythonSettings

log = logging.getLogger("hybridlink.tools")

_SCRATCH_BYTES = 64 << 20
_SYSTEM_PATHS = ("/usr/bin", "/usr/lib", "/usr/lib64", "/usr/local/lib", "/bin", "/lib", "/lib64", "/etc/ld.so.cache")
_LAUNCHER_VARIABLES = ("PATH", "HOME", "DOCKER_HOST", "XDG_RUNTIME_DIR")
_PRELOADED = ("numpy", "sympy")  # These are slow to import, and often wanted.
_MIN_WARM_MB = 512  # The warm interpreter's imports count against each call's memory limit.
_server_lock = threading.Lock()


class Bubblewrap:
    """The code sees this interpreter and its installed packages, read-only, and nothing else of the machine."""

    name = "bubblewrap"

    def __init__(self, settings: PythonSettings) -> None:
        self._settings, self._bwrap = settings, shutil.which("bwrap")

    def run(self, code: str) -> ToolResult:
        if not self._bwrap:
            return ToolResult("bwrap is not on the PATH", "failed")
        limits = _bubblewrap_limits(self._settings)
        with _server_lock:
            warm = self._settings.memory_mb >= _MIN_WARM_MB and _can_fork(self._bwrap)
            # Each set of modules has a server of its own, so that what a call finds imported depends on no other call.
            server = _fork_server(self._bwrap, tuple(name for name in _PRELOADED if name in code)) if warm else None
        start = functools.partial(server.fork, limits) if server else _cold_start(self._bwrap, limits)
        return run_call(start, code, self._settings.timeout)


class CommandSandbox:
    """The user's own command is the sandbox. It must confine files, the network and the number of processes."""

    name = "command"

    def __init__(self, settings: PythonSettings) -> None:
        self._settings = settings

    def run(self, code: str) -> ToolResult:
        environment = {name: os.environ[name] for name in _LAUNCHER_VARIABLES if name in os.environ}
        start = functools.partial(NewProcess, self._settings.command, environment, _limits(self._settings))
        return run_call(start, code, self._settings.timeout)


def _limits(settings: PythonSettings) -> dict:
    bounds = {"memory": settings.memory_mb << 20, "seconds": math.ceil(settings.timeout) + 1, "processes": 0}
    return bounds | {"uid": 0, "path": [], "script": None}


def _bubblewrap_limits(settings: PythonSettings) -> dict:
    return _limits(settings) | {
        # The process limit counts per uid, and the kernel exempts root, so each call takes a uid that nothing else has.
        "uid": (1 << 30) + secrets.randbelow(1 << 29) if os.geteuid() == 0 else 0,
        "processes": settings.max_processes,
        "path": site.getsitepackages(),
        "script": "/tmp/main.py",
        "scratch": _SCRATCH_BYTES,
    }


def _cold_start(bwrap: str, limits: dict) -> Start:
    command = _bubblewrap_command(bwrap, ["--die-with-parent"], ["SETUID", "SETGID"])
    return functools.partial(NewProcess, command, {}, limits)


@functools.cache
def _fork_server(bwrap: str, preload: tuple[str, ...]) -> ForkServer:
    capabilities = ["SETUID", "SETGID", "SETPCAP", "SYS_ADMIN", "NET_ADMIN", "KILL"]
    command = _bubblewrap_command(bwrap, ["--remount-ro", "/tmp"], capabilities)
    return ForkServer(command, site.getsitepackages(), preload)


@functools.cache
def _can_fork(bwrap: str) -> bool:
    """Some systems allow no namespaces inside bubblewrap's own."""
    limits = _bubblewrap_limits(PythonSettings(timeout=60))
    probe = run_call(functools.partial(_fork_server(bwrap, ()).fork, limits), "6 * 7", 60)
    if probe.text != "42" and run_call(_cold_start(bwrap, limits), "6 * 7", 60).text == "42":
        log.warning("The sandbox cannot start calls warm (%s), so each starts a new interpreter.", probe.text)
    return probe.text == "42"


def _bubblewrap_command(bwrap: str, options: list[str], root_capabilities: list[str]) -> list[str]:
    python = os.path.realpath(sys.executable)
    command = [bwrap, "--new-session", "--cap-drop", "ALL"]
    if os.geteuid() == 0:  # Root gets no user namespace, in which the uid could not be changed.
        command += ["--unshare-ipc", "--unshare-pid", "--unshare-net", "--unshare-uts", "--unshare-cgroup-try"]
        command += [word for name in root_capabilities for word in ("--cap-add", f"CAP_{name}")]
    else:
        command += ["--unshare-all"]
    command += ["--proc", "/proc", "--dev", "/dev"]
    for scratch in ("/tmp", "/dev/shm"):  # multiprocessing keeps its locks in /dev/shm.
        command += ["--perms", "1777", "--size", str(_SCRATCH_BYTES), "--tmpfs", scratch]
    libraries = os.path.realpath(Path(sys.base_prefix, "lib"))
    for path in (*_SYSTEM_PATHS, libraries, python, *site.getsitepackages()):
        if os.path.exists(path):
            for parent in reversed(Path(path).parents[:-1]):
                command += ["--dir", str(parent)]  # It is made here so that the changed uid may enter it.
            command += ["--ro-bind", path, path]
    command += ["--remount-ro", "/dev", "--remount-ro", "/", "--chdir", "/tmp", *options]
    return [*command, "--setenv", "LD_LIBRARY_PATH", libraries, python, "-I", "-S"]
