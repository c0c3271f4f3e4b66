"""`Environments` holds a run's environments by name, and the event loop on which their sessions wait."""

import asyncio
import importlib.util
import threading
import weakref
from collections.abc import Coroutine, Iterable, Mapping
from concurrent.futures import Future
from typing import Any, TypeVar

from tools.base import ToolUnavailable
from tools.environments.base import Description, Provider
from tools.environments.classes import ClassProvider
from tools.settings import MCP_PREFIX, URL_PREFIXES, EnvironmentLimits, EnvironmentSettings

T = TypeVar("T")
NAME_COLUMN = "environment"


class Environments:
    """Its processes and connections end when it is closed or dropped, or at exit."""

    def __init__(self, references: str | Mapping[str, str], limits: EnvironmentLimits) -> None:
        self.limits, self._by_name = limits, not isinstance(references, str)
        named = {"": references} if isinstance(references, str) else references
        self.providers = {name: _provider(reference, limits) for name, reference in named.items()}
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, name="environments", daemon=True).start()
        self.close = weakref.finalize(self, _shut_down, self._loop)
        pending = {name: self.submit(provider.describe()) for name, provider in self.providers.items()}
        self.descriptions: dict[str, Description] = {name: future.result() for name, future in pending.items()}

    @property
    def tool_names(self) -> set[str]:
        return {name for description in self.descriptions.values() for name in description.tool_names}

    def others(self, tools: Iterable[str]) -> tuple[str, ...]:
        """Return the tool names that no environment supplies."""
        return tuple(name for name in tools if name not in self.tool_names)

    def choose(self, row: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
        """Return the name of a row's environment and the columns for its `reset`. An unfit row raises ValueError."""
        columns = dict(row)
        name = str(columns.pop(NAME_COLUMN, None)) if self._by_name else ""
        if name not in self.providers:
            raise ValueError(f"its `{NAME_COLUMN}` column should be one of {', '.join(self.providers)}, not {name}")
        if missing := [column for column in self.descriptions[name].required_columns if column not in columns]:
            raise ValueError(f"`reset` needs the column {missing[0]!r}, and it has {', '.join(columns) or 'none'}")
        return name, columns

    def submit(self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)


def open_environments(settings: EnvironmentSettings) -> Environments | None:
    return Environments(settings.environment, settings.environment_limits) if settings.environment else None


def _provider(reference: str, limits: EnvironmentLimits) -> Provider:
    if reference.startswith(URL_PREFIXES):
        _require("websockets", "openenv", reference)
        from tools.environments.openenv import OpenEnvProvider

        return OpenEnvProvider(reference, limits)
    if reference.startswith(MCP_PREFIX):
        _require("mcp", "mcp", reference)
        from tools.environments.mcp_sessions import McpProvider

        return McpProvider(reference.removeprefix(MCP_PREFIX), limits)
    return ClassProvider(reference, limits)


def _require(package: str, extra: str, reference: str) -> None:
    if not importlib.util.find_spec(package):
        raise ToolUnavailable(f"environment {reference} needs the `{package}` package, of the extra `{extra}`")


def _shut_down(loop: asyncio.AbstractEventLoop) -> None:
    async def cancel_all() -> None:
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            if not task.cancelling():  # A second request would interrupt the task's cleaning up.
                task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    done = asyncio.run_coroutine_threadsafe(cancel_all(), loop)
    done.add_done_callback(lambda _: loop.call_soon_threadsafe(loop.stop))
    if threading.current_thread().name != "environments":  # The garbage collector may run on that very thread.
        done.result()
