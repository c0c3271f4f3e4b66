"""All kinds of environment have these interfaces. Their methods run on one event loop, beside the engine's."""

import math
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Any, Protocol

from tools.base import Schema, ToolResult


class EnvironmentFailed(Exception):
    """The environment broke, which costs this episode."""


class SessionLost(EnvironmentFailed):
    """The episode's state went with a process that others shared, so it may start again."""

    def __init__(self, message: str, suspect: bool) -> None:
        super().__init__(message)
        self.suspect = suspect  # The episode had a call running at that moment.


@dataclass(frozen=True)
class Description:
    tools: list[Schema]
    gives_reward: bool
    responds: bool = False
    required_columns: tuple[str, ...] = ()  # `reset` needs these columns of a row.

    @property
    def tool_names(self) -> list[str]:
        return [tool["function"]["name"] for tool in self.tools]


class Session(Protocol):
    """A session holds one episode's state. If one of its methods raises, the episode fails."""

    async def reset(self, row: dict[str, Any]) -> str | None: ...

    async def call(self, name: str, arguments: dict[str, Any]) -> ToolResult: ...

    async def respond(self, reply: str) -> str | None: ...

    async def get_reward(self) -> float: ...


class Provider(Protocol):
    async def describe(self) -> Description:
        """Describe the environment, or raise `ToolUnavailable` if it does not exist."""

    def session(self, alone: bool = False) -> AbstractAsyncContextManager[Session]:
        """Open a session when there is room for one. `alone` asks that no other episode share its process."""


def as_reward(text: str) -> float:
    """Parse a function's result as a finite number."""
    try:
        value = float({"true": "1", "false": "0"}.get(text, text))
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise ValueError(f"returned {text[:40]!r}, which is not a finite number")
    return value
