"""Plug-in tools and reward functions call a function in the user's file through this class."""

from pathlib import Path
from typing import Any

from tools.base import CallFailed, Schema, ToolResult, ToolUnavailable
from tools.output import hide_secrets
from tools.workers import FunctionWorkers


class HostedFunction:
    def __init__(self, reference: str, timeout: float, processes: int = 1, is_reward: bool = False) -> None:
        self.file, _, self.name = reference.rpartition(":")
        self._workers = FunctionWorkers(self.file, self.name, timeout, processes, Path(self.file).parent, is_reward)
        self.schema = self._workers.parameters()

    def tool_schema(self) -> Schema:
        return self._workers.tool_schema()

    def __call__(self, arguments: dict[str, Any]) -> ToolResult:
        try:
            result = self._workers.call(arguments)
        except (CallFailed, ToolUnavailable) as error:
            return ToolResult(str(error), "failed")
        return ToolResult(hide_secrets(result.text), result.status)
