"""An environment is what an episode acts on: it runs tools, answers replies and gives a reward."""

import asyncio
from collections.abc import Collection, Iterable
from concurrent.futures import ThreadPoolExecutor

from hybridlink.config.generation import EngineSettings
from hybridlink.episode import Episode
from hybridlink.markup import Call
from hybridlink.model.hybrid import HybridModel
from hybridlink.model.schemas import tool_schemas
from tools.base import PLAIN_TOOLS, Schema, Tool, ToolResult
from tools.plugins.tool import PluginTool


class CallDeferred(Exception):
    """`Environment.call` raises this to end the turn at a call whose result will come with a later request."""


class Environment:
    """The base environment has no tools, says nothing and gives no reward.

    Its methods run between forward passes, so they must await slow work. Meanwhile the episode keeps its KV cache.
    """

    tools: Collection[str] = ()  # A call of any other name is answered with an error.

    async def reset(self) -> str | None:
        """Begin the episode. Any text that is returned is added to the first message."""
        return None

    async def call(self, call: Call) -> ToolResult:
        """Run a tool. `EnvironmentFailed` ends the episode, and the model sees any other error as a failed result."""
        raise NotImplementedError

    async def respond(self, turn: Episode) -> str | None:
        """Return the user's next message after a finished turn, or None to end the episode."""
        return None

    async def reward(self, episode: Episode) -> float | None:
        return None

    def close(self) -> None:
        """Release the episode's resources, whether it ended, failed or was cancelled."""


class ToolEnvironment(Environment):
    """Built-in tools and plug-ins run on a thread pool. They keep no state, so all episodes share one of these."""

    tools: dict[str, Tool]

    def __init__(self, tools: Iterable[Tool] = (), threads: int | None = None) -> None:
        self.tools = {tool.name: tool for tool in tools}
        self._threads = ThreadPoolExecutor(threads or EngineSettings().tool_threads, "tool")

    def schemas(self, model: HybridModel) -> list[Schema] | None:
        """Return the schemas for a prompt to show, or None if there is nothing to add to its system prompt.

        In the paper's format, the checkpoint's system prompt already describes the tools that it lists.
        """
        if not (config := model.agent_config):
            return None
        if config.format == "chat":
            return tool_schemas(self.tools.values())
        return tool_schemas(tool for name, tool in self.tools.items() if name not in config.tools) or None

    async def call(self, call: Call) -> ToolResult:
        tool = self.tools[call.tool]
        takes_text = call.tool in PLAIN_TOOLS and not isinstance(tool, PluginTool)
        result = await asyncio.wrap_future(self._threads.submit(tool, call.text if takes_text else call.argument))
        return result if isinstance(result, ToolResult) else ToolResult(str(result))
