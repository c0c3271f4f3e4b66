"""A function in the user's file, as a tool or a reward calls it."""

from pathlib import Path
from typing import Any

from tools.base import CallFailed, ToolResult, ToolUnavailable
from tools.output import hide_secrets
from tools.workers import FunctionWorkers


class HostedFunction:
    def __init__(self, reference: str, timeout: float, processes: int = 1) -> None:
        self.file, _, self.name = reference.rpartition(":")
        self._workers = FunctionWorkers(self.file, self.name, timeout, processes, path=Path(self.file).parent)
        self.doc, self.schema = self._workers.describe()

    def __call__(self, arguments: dict[str, Any]) -> ToolResult:
        try:
            result = self._workers.call(arguments)
        except (CallFailed, ToolUnavailable) as error:
            return ToolResult(str(error), "failed")
        return ToolResult(hide_secrets(result.text), result.status)
