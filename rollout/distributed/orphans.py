"""Ending processes when this one is killed. As a script, this is the guard that does it."""

import os
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress


@contextmanager
def ended_with_this_process(pids: list[int]) -> Iterator[None]:
    """They are held by descriptors, which unlike numbers never pass to another process. That takes Linux."""
    handles = []
    for pid in pids:
        with suppress(OSError, AttributeError):
            handles.append(os.pidfd_open(pid))
    command = [sys.executable, "-I", "-S", __file__, *map(str, handles)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=handles, start_new_session=True):
        for handle in handles:
            os.close(handle)
        yield


if __name__ == "__main__":
    sys.stdin.read()  # until the other end is closed, however that comes about
    for number in sys.argv[1:]:
        with suppress(OSError):
            signal.pidfd_send_signal(int(number), signal.SIGKILL)
