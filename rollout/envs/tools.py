"""The built-in tools and the plug-ins as an environment. It keeps no state, so all episodes share one."""

from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor

from hybridlink.markup import Call
from rollout.envs.environment import Environment
from tools.base import PLAIN_TOOLS, Tool, ToolResult
from tools.plugins.tool import PluginTool


class ToolEnvironment(Environment):
    tools: dict[str, Tool]

    def __init__(self, tools: Iterable[Tool], threads: int) -> None:
        self.tools = {tool.name: tool for tool in tools}
        self._threads = ThreadPoolExecutor(threads, "tool")

    def call(self, call: Call) -> Future[ToolResult]:
        return self._threads.submit(_run, self.tools[call.tool], call)


def _run(tool: Tool, call: Call) -> ToolResult:
    takes_text = call.tool in PLAIN_TOOLS and not isinstance(tool, PluginTool)
    result = tool(call.text if takes_text else call.argument)
    return result if isinstance(result, ToolResult) else ToolResult(str(result))
