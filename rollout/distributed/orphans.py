"""Run as a script, this file is a guard that ends some processes when its parent is killed."""

import os
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress


@contextmanager
def ended_with_this_process(pids: list[int]) -> Iterator[None]:
    """The guard holds Linux's pidfds, which unlike process ids never pass to another process."""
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
    sys.stdin.read()  # This returns when the parent closes its end, or dies.
    for number in sys.argv[1:]:
        with suppress(OSError):
            signal.pidfd_send_signal(int(number), signal.SIGKILL)
