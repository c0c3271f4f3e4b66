"""This module calls the tools of an MCP server over stdin and stdout."""

import functools
import json
import logging
import os
import shlex
import tempfile
from contextlib import ExitStack
from typing import IO, Any

import mcp
from anyio.from_thread import start_blocking_portal

from tools.base import Schema, ToolResult, ToolUnavailable, tool_schema
from tools.output import hide_secrets
from tools.plugins.tool import PluginTool
from tools.pool import Pool
from tools.settings import McpServer, PluginSettings

logging.getLogger("mcp").addHandler(logging.NullHandler())  # Otherwise a stray print shows as a traceback.

START_SECONDS = 120  # A launcher such as npx may fetch the server first.


def server_tools(server: McpServer, settings: PluginSettings) -> list[PluginTool]:
    pool = Pool(functools.partial(_Connection, server, settings.timeout), server.processes)

    def call(name: str, arguments: dict[str, Any]) -> ToolResult:
        try:
            with pool.borrow() as connection:
                return connection.call(name, arguments)
        except Exception as error:
            return ToolResult(f"{type(error).__name__}: {error}", "failed")

    with pool.borrow() as connection:
        return [
            PluginTool(schema_of(tool), functools.partial(call, tool.name), settings.max_output_chars)
            for tool in connection.tools
        ]


class _Connection:
    """The library is asynchronous, so each connection has an event loop on a thread of its own."""

    def __init__(self, server: McpServer, timeout: float) -> None:
        name = f"the MCP server `{shlex.join(server.command)}`"
        if unset := [variable for variable in server.env if variable not in os.environ]:
            raise ToolUnavailable(f"{name} is to get the variable {unset[0]}, which is not set")
        parameters = mcp.StdioServerParameters(
            command=server.command[0],
            args=list(server.command[1:]),
            env={variable: os.environ[variable] for variable in server.env},
            cwd=server.cwd,
        )
        self._timeout = timeout
        with tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace") as log:  # An error quotes this log.
            try:
                with ExitStack() as stack:
                    self._portal = stack.enter_context(start_blocking_portal())
                    client = mcp.Client(mcp.stdio_client(parameters, log), read_timeout_seconds=START_SECONDS)
                    self._client = stack.enter_context(self._portal.wrap_async_context_manager(client))
                    self.tools = self._portal.call(list_tools, self._client)
                    self.close = stack.pop_all().close
            except Exception as error:
                raise ToolUnavailable(hide_secrets(f"{name} did not start: {why_not_started(error, log)}")) from None

    def call(self, name: str, arguments: dict[str, Any]) -> ToolResult:
        return self._portal.call(call_tool, self._client, name, arguments, self._timeout)


async def call_tool(client: mcp.Client, name: str, arguments: dict[str, Any], timeout: float) -> ToolResult:
    """Call a tool. This raises if the server hangs or dies."""
    try:
        result = await client.call_tool(name, arguments, timeout)
    except mcp.MCPError as error:
        if error.error.code != mcp.types.INVALID_PARAMS:
            raise
        return ToolResult(error.error.message, "error")
    parts = [_as_text(part) for part in result.content]
    if not parts and result.structured_content is not None:
        parts = [json.dumps(result.structured_content, ensure_ascii=False)]
    return ToolResult("\n".join(parts), "error" if result.is_error else "ok")


async def list_tools(client: mcp.Client) -> list[mcp.types.Tool]:
    """Read all pages. A cursor is opaque, so an empty one leads to a page too, but a repeated one ends the list."""
    tools: dict[str, mcp.types.Tool] = {}
    cursors: list[str | None] = []
    cursor = None
    while cursor not in cursors:
        cursors.append(cursor)
        page = await client.list_tools(cursor=cursor)
        tools |= {tool.name: tool for tool in page.tools}
        cursor = page.next_cursor
    return [*tools.values()]


def schema_of(tool: mcp.types.Tool) -> Schema:
    return tool_schema(tool.name, tool.description or "", tool.input_schema)


def why_not_started(error: Exception, log: IO[str]) -> str:
    log.seek(0)
    return log.read().strip().rpartition("\n")[2] or _innermost(error)


def _as_text(part: mcp.types.ContentBlock) -> str:
    match part:
        case (
            mcp.types.TextContent(text=text)
            | mcp.types.EmbeddedResource(resource=mcp.types.TextResourceContents(text=text))
        ):
            return text
        case (
            mcp.types.ResourceLink(uri=uri)
            | mcp.types.EmbeddedResource(resource=mcp.types.BlobResourceContents(uri=uri))
        ):
            return f"[{part.type}: {uri}]"
    return f"[{part.type}]"


def _innermost(error: BaseException) -> str:
    return _innermost(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else str(error).partition("\n")[0]
