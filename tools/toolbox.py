"""From the tool names in a checkpoint or a config to tools that run."""

from collections.abc import Iterable

from tools.base import Tool, ToolUnavailable
from tools.python import PythonTool
from tools.settings import ToolSettings


def build_tools(names: Iterable[str], settings: ToolSettings) -> list[Tool]:
    names = list(names)
    if missing := [name for name in names if name != "python"]:
        raise ToolUnavailable(
            f"no built-in tool is called {missing[0]!r}. Choose the tools with `--tools python`, "
            "or pass your own to Agent.from_pretrained(tools=...)"
        )
    return [PythonTool(settings.python)] if names else []


def sandbox_name(tools: Iterable[Tool]) -> str | None:
    """Which sandbox runs the code, for the record of a run."""
    return next((tool.sandbox.name for tool in tools if isinstance(tool, PythonTool)), None)
