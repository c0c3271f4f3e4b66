"""An OpenEnv server becomes an environment with a WebSocket session for each episode.

This speaks the wire protocol itself: OpenEnv's own client needs an older `mcp` than the plug-ins do.
"""

import asyncio
import contextlib
import json
import time
from collections.abc import AsyncIterator
from typing import Any

import httpx2
from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import ConnectionClosed, WebSocketException

from tools.base import Schema, ToolResult, ToolUnavailable, tool_schema
from tools.environments.base import Description, EnvironmentFailed, as_reward
from tools.settings import EnvironmentLimits

_PATIENCE = 10  # An episode waits this many timeouts while other clients hold all of a server's sessions.
_RETRY_SECONDS = 0.05


class _Refused(EnvironmentFailed):
    """The server answered with an error."""

    def __init__(self, error: dict[str, Any]) -> None:
        faults = [": ".join([*map(str, fault["loc"]), fault["msg"]]) for fault in error.get("errors", ())]
        super().__init__("; ".join(faults) or error.get("message", "no reason given"))
        self.code = error.get("code")


class OpenEnvProvider:
    def __init__(self, url: str, limits: EnvironmentLimits) -> None:
        self._url, self._timeout = url, limits.timeout
        self._has_tools = False  # This is true for OpenEnv's MCP environments.
        self._queue = asyncio.Lock()  # Only the first episode in the queue asks for a session.
        self._open = 0

    async def describe(self) -> Description:
        try:
            async with httpx2.AsyncClient(base_url=self._url, timeout=self._timeout) as client:
                action = (await client.get("/schema")).raise_for_status().json()["action"]
            kind = action.get("properties", {}).get("type", {}).get("const")
            self._has_tools = kind == "call_tool" or action.get("title") == "Action"
            return Description(await self._listed_tools() if self._has_tools else [_step_tool(action)], True)
        except (httpx2.HTTPError, WebSocketException, OSError, EnvironmentFailed, LookupError, ValueError) as error:
            reason = f"{type(error).__name__}: {error}".splitlines()[0]
            raise ToolUnavailable(f"environment {self._url}: no OpenEnv server answers there ({reason})") from None

    @contextlib.asynccontextmanager
    async def session(self, alone: bool = False) -> AsyncIterator["_Session"]:
        async with self._queue:
            give_up = time.monotonic() + _PATIENCE * self._timeout
            while not (session := await self._try_session()):
                if self._open:
                    give_up = time.monotonic() + _PATIENCE * self._timeout
                elif time.monotonic() > give_up:
                    raise EnvironmentFailed("the server has no free session; raise its max_concurrent_envs")
                await asyncio.sleep(_RETRY_SECONDS)
        self._open += 1
        try:
            yield session
        finally:
            self._open -= 1
            await session.socket.close()

    async def _try_session(self) -> "_Session | None":
        socket = await connect(f"ws{self._url.removeprefix('http')}/ws", open_timeout=self._timeout, max_size=None)
        session = _Session(socket, self._timeout, self._has_tools)
        try:
            # A full server accepts the connection and only then says so. An unknown message touches no environment.
            await session.ask("ping")
        except BaseException as error:
            if isinstance(error, _Refused) and error.code == "UNKNOWN_TYPE":
                return session
            await socket.close()
            if isinstance(error, _Refused) and error.code == "CAPACITY_REACHED":
                return None
            raise
        return session

    async def _listed_tools(self) -> list[Schema]:
        async with self.session() as session:
            tools = (await session.ask("step", data={"type": "list_tools"}))["observation"]["tools"]
        return [tool_schema(tool["name"], tool["description"], tool["input_schema"]) for tool in tools]


class _Session:
    def __init__(self, socket: ClientConnection, timeout: float, has_tools: bool) -> None:
        self.socket, self._timeout, self._has_tools = socket, timeout, has_tools
        self._return, self._done = 0.0, False

    async def reset(self, row: dict[str, Any]) -> str | None:
        return _shown((await self.ask("reset", data=row))["observation"])

    async def call(self, name: str, arguments: dict[str, Any]) -> ToolResult:
        if self._done:
            return ToolResult("The episode is over.", "error")
        action = {"type": "call_tool", "tool_name": name, "arguments": arguments} if self._has_tools else arguments
        try:
            step = await self.ask("step", data=action)
        except _Refused as error:
            if error.code not in ("VALIDATION_ERROR", "EXECUTION_ERROR"):
                raise
            return ToolResult(str(error), "error")
        self._return += as_reward(json.dumps(step.get("reward") or 0))
        self._done = bool(step.get("done"))
        return _tool_result(step["observation"]) if self._has_tools else ToolResult(_shown(step["observation"]))

    async def respond(self, reply: str) -> str | None:
        return None

    async def get_reward(self) -> float:
        return self._return

    async def ask(self, kind: str, **fields: Any) -> dict[str, Any]:
        try:
            async with asyncio.timeout(self._timeout):
                with contextlib.suppress(ConnectionClosed):  # The server may have said why before it closed.
                    await self.socket.send(json.dumps({"type": kind, **fields}, default=str))
                reply = json.loads(await self.socket.recv())
        except TimeoutError:
            raise EnvironmentFailed(f"no result within {self._timeout:g} s") from None
        if reply["type"] == "error":
            raise _Refused(reply["data"])
        return reply["data"]


def _step_tool(action: dict[str, Any]) -> Schema:
    fields = {name: field for name, field in action.get("properties", {}).items() if name != "metadata"}
    parameters = {key: value for key, value in action.items() if key not in ("title", "description")}
    return tool_schema("step", action.get("description", "Take an action."), parameters | {"properties": fields})


def _shown(observation: dict[str, Any]) -> str:
    """Show an observation's only field if that is text, and else all fields as JSON. Metadata stays hidden."""
    fields = {name: value for name, value in observation.items() if name != "metadata"}
    match [*fields.values()]:
        case []:
            return ""
        case [str(text)]:
            return text
    return json.dumps(fields, ensure_ascii=False)


def _tool_result(observation: dict[str, Any]) -> ToolResult:
    if error := observation.get("error"):
        if error["error_type"] in ("timeout", "transport_error"):
            raise EnvironmentFailed(error["message"])
        return ToolResult(error["message"], "error")
    match result := observation.get("result"):
        case {"content": [*parts], **rest}:
            text = "\n".join(part.get("text", f"[{part.get('type')}]") for part in parts)
            return ToolResult(text, "error" if rest.get("is_error") else "ok")
    return ToolResult(_shown({"result": result}) if isinstance(result, str) else json.dumps(result, ensure_ascii=False))
