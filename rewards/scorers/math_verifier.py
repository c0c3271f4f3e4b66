"""Math-Verify from any thread, with a time limit that holds.

Its own limits are signals: they need the main thread, and cannot interrupt a long big-number operation. So it runs
in a process of its own, which is replaced when an answer takes too long.
"""

import atexit
import json
import os
import select
import subprocess
import sys
import threading
from pathlib import Path

from hybridlink.errors import RunStopped

_START_SECONDS = 120


class MathJudge:
    def __init__(self, seconds: float = 10) -> None:
        self._seconds = seconds
        self._lock = threading.Lock()
        self._process: subprocess.Popen[str] | None = None
        atexit.register(self.close)

    def equivalent(self, answer: str, gold: str) -> bool:
        with self._lock:
            if self._process is None or self._process.poll() is not None:
                self._start()
            assert self._process and self._process.stdin
            print(json.dumps([answer, gold]), file=self._process.stdin, flush=True)
            return self._reply(self._seconds) == "true"

    def close(self) -> None:
        if self._process:
            self._process.kill()
            self._process.communicate()
            self._process = None

    def _start(self) -> None:
        paths = [str(Path(__file__).parents[2]), *filter(None, [os.environ.get("PYTHONPATH")])]
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "rewards.scorers.math_worker"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(paths), "OPENBLAS_NUM_THREADS": "1"},
            text=True,
        )
        if self._reply(_START_SECONDS) != "ready":
            raise RunStopped("Math-Verify did not start; `python -m rewards.scorers.math_worker` shows why")

    def _reply(self, seconds: float) -> str:
        assert self._process and self._process.stdout
        answered = select.select([self._process.stdout], [], [], seconds)[0]
        line = self._process.stdout.readline().strip() if answered else ""
        if not line:
            self.close()
        return line
