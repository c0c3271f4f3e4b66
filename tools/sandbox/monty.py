"""The fallback sandbox is Monty, an interpreter for a subset of Python that has no access to the machine."""

from pydantic_monty import CollectString, Monty, MontyCrashedError, MontyError, ResourceLimits

from tools.base import ToolResult
from tools.sandbox.call import timed_out
from tools.settings import PythonSettings


class MontySandbox:
    name = "monty"

    def __init__(self, settings: PythonSettings) -> None:
        self._settings = settings

    def run(self, code: str) -> ToolResult:
        seconds = self._settings.timeout
        limits = ResourceLimits(
            max_feed_duration_secs=seconds, max_total_sleep_secs=seconds, max_memory=self._settings.memory_mb << 20
        )
        printed = CollectString(max_bytes=4 << 20)
        try:
            with Monty(max_processes=1, request_timeout=seconds + 1) as pool, pool.checkout(limits=limits) as session:
                value = session.feed_run(code, print_callback=printed)
        except FileNotFoundError as error:  # Monty's program is not installed.
            return ToolResult(str(error), "failed")
        except MontyCrashedError as error:
            return timed_out(printed.output, seconds) if error.timed_out else ToolResult(f"stopped: {error}", "error")
        except MontyError as error:
            cause = error.exception()
            if isinstance(cause, TimeoutError):
                return timed_out(printed.output, seconds)
            return ToolResult(f"{printed.output}{type(cause).__name__}: {cause}".strip(), "error")
        return ToolResult((printed.output + ("" if value is None else str(value))).strip())
