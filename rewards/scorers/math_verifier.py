"""`MathVerifier` runs Math-Verify from any thread, with a time limit that holds.

Its own limits are signals: they need the main thread, and cannot interrupt a long big-number operation. So it runs
in worker processes, as a plug-in does, and one that takes too long over an answer is replaced.
"""

from pathlib import Path

from hybridlink.errors import RunStopped
from tools.base import CallFailed, ToolUnavailable
from tools.plugins.hosted import HostedFunction

_WORKER = Path(__file__).with_name("math_worker.py")
_PROCESSES = 4  # This is the most, and a process starts only when the others are busy.


class MathVerifier:
    def __init__(self, seconds: float = 10) -> None:
        self._function = HostedFunction(f"{_WORKER}:equivalent", seconds, _PROCESSES, path=_WORKER.parents[2])

    def equivalent(self, answer: str, gold: str) -> bool:
        """Compare two formulas. If Math-Verify cannot start, raise `RunStopped`, since the answer may be right."""
        try:
            return self._function.call({"answer": answer, "gold": gold}).text == "true"
        except ToolUnavailable as error:
            raise RunStopped(f"Math-Verify did not start: {error}") from None
        except CallFailed:  # The answer took too much time or memory.
            return False
