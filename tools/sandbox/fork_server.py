"""This warm interpreter inside bubblewrap forks a sandbox for each call. It never reads a call's code or output.

    server -> supervisor -> init (pid 1 of new namespaces) -> program

A call gets what a bubblewrap of its own would give it: its own processes, mounts, scratch space, network, IPC, session
and user, and no capabilities. Its source is passed to `python -c`, followed by the runner's, so it may use the standard
library only.
"""

import ctypes
import fcntl
import gc
import importlib
import json
import os
import select
import signal
import socket
import struct
import sys
import types
from collections.abc import Callable
from contextlib import suppress
from typing import Any

# These are the flags for new mount, UTS, IPC, PID and network namespaces.
_NEW_NAMESPACES = 0x00020000 | 0x04000000 | 0x08000000 | 0x20000000 | 0x40000000
_NEW_USER_NAMESPACE = 0x10000000
_MS_RDONLY, _MS_NOSUID, _MS_NODEV, _MS_NOEXEC, _MS_BIND, _MS_REC, _MS_PRIVATE = 1, 2, 4, 8, 1 << 12, 1 << 14, 1 << 18
_PR_CAPBSET_READ, _PR_CAPBSET_DROP = 23, 24
_CAPABILITY_VERSION_3 = 0x20080522
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1

_libc = ctypes.CDLL(None, use_errno=True)
runner: Any = types.ModuleType("runner")


def serve(path: list[str], preload: list[str]) -> None:
    """A request is JSON with four descriptors: stdin, stdout, stderr, and a socket for the exit status."""
    requests = socket.socket(fileno=os.dup(0))
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel reaps the supervisors.
    runner.set_up(path)
    for module in preload:
        with suppress(Exception):  # The program will meet the same error.
            importlib.import_module(module)
    gc.freeze()  # Otherwise a child's first collection would copy every page.
    while True:
        message, descriptors, _, _ = socket.recv_fds(requests, 1 << 16, 4)
        if not message:
            return
        _fork(_supervise, json.loads(message), descriptors, requests)
        for descriptor in descriptors:
            os.close(descriptor)


def _fork(child: Callable[..., int], *arguments: Any) -> int:
    if pid := os.fork():
        return pid
    status = 1
    try:
        status = child(*arguments)
    except Exception as error:
        print(f"{type(error).__name__}: {error}", file=sys.stderr)
    finally:
        os._exit(status)


def _supervise(request: dict, descriptors: list[int], requests: socket.socket) -> int:
    """The supervisor stays outside the call's PID namespace, and ends the call when its caller hangs up or dies."""
    requests.close()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    *streams, caller = descriptors
    for number, descriptor in enumerate(streams):
        os.dup2(descriptor, number)
        os.close(descriptor)
    _unshare(as_root=bool(request["uid"]))
    ended, alive = os.pipe()
    init = _fork(_init, request, alive, [caller, ended])
    for descriptor in (0, 1, 2, alive):
        os.close(descriptor)
    select.select([caller, ended], [], [])
    os.kill(init, signal.SIGKILL)  # With its init, the kernel ends every process of the namespace.
    os.write(caller, bytes([_exit_status(os.waitpid(init, 0)[1])]))
    return 0


def _init(request: dict, alive: int, foreign: list[int]) -> int:
    for descriptor in foreign:
        os.close(descriptor)
    os.setsid()  # A signal to the process group would cross PID namespaces.
    _mount_scratch(request["scratch"])
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    _drop_privileges(request["uid"])
    program = _fork(_program, request, alive)
    while (child := os.wait())[0] != program:
        pass
    return _exit_status(child[1])


def _program(request: dict, alive: int) -> int:
    os.close(alive)
    for name in ("numpy.random", "sympy.core.random"):  # Otherwise every call would draw the same numbers.
        if name in sys.modules:
            sys.modules[name].seed()
    return runner.run(request | {"processes": request["processes"] + 1})  # The init has the same uid, so it counts.


def _unshare(as_root: bool) -> None:
    """Root gives each call a uid of its own later. Any other user gives it a user namespace."""
    uid, gid = os.getuid(), os.getgid()
    _call("unshare", _NEW_NAMESPACES if as_root else _NEW_NAMESPACES | _NEW_USER_NAMESPACE)
    if not as_root:
        for name, text in (("setgroups", "deny"), ("uid_map", f"{uid} {uid} 1"), ("gid_map", f"{gid} {gid} 1")):
            with open(f"/proc/self/{name}", "w") as file:
                file.write(text)


def _mount_scratch(size: int) -> None:
    _mount("none", "/", "", _MS_REC | _MS_PRIVATE)
    _mount("proc", "/proc", "proc", _MS_RDONLY | _MS_NOSUID | _MS_NODEV | _MS_NOEXEC)
    _mount("devpts", "/dev/pts", "devpts", _MS_NOSUID | _MS_NOEXEC, "newinstance,ptmxmode=0666,mode=620")
    for folder in ("/dev/shm", "/tmp"):
        # An environment that is installed there is bound again, and stays read-only.
        covered = {entry.path: os.open(entry.path, os.O_PATH) for entry in os.scandir(folder)}
        _mount("tmpfs", folder, "tmpfs", _MS_NOSUID | _MS_NODEV, f"size={size},mode=1777")
        for path, descriptor in covered.items():
            os.mkdir(path)
            _mount(f"/proc/self/fd/{descriptor}", path, "", _MS_BIND | _MS_REC)
            os.close(descriptor)
    os.chdir("/tmp")


def _drop_privileges(uid: int) -> None:
    capability = 0
    while _libc.prctl(_PR_CAPBSET_READ, ctypes.c_ulong(capability)) >= 0:
        _call("prctl", _PR_CAPBSET_DROP, ctypes.c_ulong(capability))
        capability += 1
    runner.change_user(uid)
    _call("capset", struct.pack("Ii", _CAPABILITY_VERSION_3, 0), bytes(24))


def _mount(source: str, target: str, kind: str, flags: int, options: str = "") -> None:
    _call("mount", source.encode(), target.encode(), kind.encode(), ctypes.c_ulong(flags), options.encode())


def _call(function: str, *arguments: Any) -> None:
    if _libc[function](*arguments):
        raise OSError(ctypes.get_errno(), f"{function}: {os.strerror(ctypes.get_errno())}")


def _exit_status(wait_status: int) -> int:
    """Report a fatal signal as 128 plus its number, as bubblewrap and shells do."""
    code = os.waitstatus_to_exitcode(wait_status)
    return code if code >= 0 else 128 - code


if __name__ == "__main__":
    exec(sys.argv[1], vars(runner))
    serve(*json.loads(sys.argv[2]))
