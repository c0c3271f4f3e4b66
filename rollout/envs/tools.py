"""The built-in tools and the plug-ins as an environment. It keeps no state, so all episodes share one."""

from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from hybridlink.markup import Call
from rollout.envs.environment import Environment
from tools.base import Tool, ToolResult


class ToolEnvironment(Environment):
    tools: dict[str, Tool]

    def __init__(self, tools: Iterable[Tool], threads: int) -> None:
        self.tools = {tool.name: tool for tool in tools}
        self._threads = ThreadPoolExecutor(threads, "tool")

    def call(self, call: Call) -> Future[ToolResult]:
        return self._threads.submit(_run, self.tools[call.tool], call.argument)


def _run(tool: Tool, argument: Any) -> ToolResult:
    result = tool(argument)
    return result if isinstance(result, ToolResult) else ToolResult(str(result))
