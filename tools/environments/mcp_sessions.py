"""An MCP server becomes an environment with a session for each episode. Over stdio, a session is a process."""

import asyncio
import contextlib
import os
import shlex
import tempfile
from collections.abc import AsyncIterator
from typing import Any

import mcp

from tools.base import ToolResult, ToolUnavailable
from tools.environments.base import Description, EnvironmentFailed, as_reward
from tools.output import hide_secrets
from tools.plugins.mcp_server import START_SECONDS, call_tool, list_tools, schema_of, why_not_started
from tools.settings import EnvironmentLimits

_HOOKS = ("reset", "respond", "get_reward")  # Tools of these names act as a class's methods, and stay hidden.


class McpProvider:
    def __init__(self, command: str, limits: EnvironmentLimits) -> None:
        self._command, self._timeout = command, limits.timeout
        self._room = asyncio.Semaphore(limits.processes)

    async def describe(self) -> Description:
        try:
            async with self.session() as session:
                tools = session.tools
        except EnvironmentFailed as error:
            raise ToolUnavailable(hide_secrets(str(error))) from None
        shown = [tool for name, tool in tools.items() if name not in _HOOKS]
        return Description(
            [*map(schema_of, shown)],
            gives_reward="get_reward" in tools,
            responds="respond" in tools,
            required_columns=tuple(tools["reset"].input_schema.get("required", ())) if "reset" in tools else (),
        )

    @contextlib.asynccontextmanager
    async def session(self, alone: bool = False) -> AsyncIterator["_Session"]:
        program, *words = shlex.split(self._command)
        parameters = mcp.StdioServerParameters(command=program, args=words, env=dict(os.environ))
        async with self._room, contextlib.AsyncExitStack() as stack:
            log = stack.enter_context(tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace"))  # noqa: SIM115
            try:
                client = mcp.Client(mcp.stdio_client(parameters, log), read_timeout_seconds=START_SECONDS)
                tools = await list_tools(await stack.enter_async_context(client))
            except Exception as error:
                reason = why_not_started(error, log)
                raise EnvironmentFailed(f"the MCP server `{self._command}` did not start: {reason}") from None
            yield _Session(client, {tool.name: tool for tool in tools}, self._timeout)


class _Session:
    def __init__(self, client: mcp.Client, tools: dict[str, mcp.types.Tool], timeout: float) -> None:
        self._client, self.tools, self._timeout = client, tools, timeout

    async def reset(self, row: dict[str, Any]) -> str | None:
        if "reset" not in self.tools:
            return None
        return await self._hook("reset", {name: row[name] for name in self._parameters("reset") if name in row}) or None

    async def call(self, name: str, arguments: dict[str, Any]) -> ToolResult:
        return await call_tool(self._client, name, arguments, self._timeout)

    async def respond(self, reply: str) -> str | None:
        return await self._hook("respond", dict.fromkeys(self._parameters("respond")[:1], reply)) or None

    async def get_reward(self) -> float:
        return as_reward(await self._hook("get_reward", {}))

    def _parameters(self, name: str) -> list[str]:
        return list(self.tools[name].input_schema.get("properties", ()))

    async def _hook(self, name: str, arguments: dict[str, Any]) -> str:
        result = await self.call(name, arguments)
        if result.status != "ok":
            raise EnvironmentFailed(result.text)
        return "" if result.text == '{"result": null}' else result.text  # The Python SDK sends None like this.
