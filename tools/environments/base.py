"""What the kinds of environment have in common. Their methods run on one event loop, in a thread beside the engine."""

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
        self.suspect = suspect  # it had a call running then


@dataclass(frozen=True)
class Description:
    tools: list[Schema]
    gives_reward: bool
    responds: bool = False
    required_columns: tuple[str, ...] = ()  # of a row, for its `reset`

    @property
    def tool_names(self) -> list[str]:
        return [tool["function"]["name"] for tool in self.tools]


class Session(Protocol):
    """One episode's state. Whatever a method raises costs the episode."""

    async def reset(self, row: dict[str, Any]) -> str | None: ...

    async def call(self, name: str, arguments: dict[str, Any]) -> ToolResult: ...

    async def respond(self, reply: str) -> str | None: ...

    async def get_reward(self) -> float: ...


class Provider(Protocol):
    async def describe(self) -> Description:
        """Raises `ToolUnavailable` if there is no such environment."""

    def session(self, alone: bool = False) -> AbstractAsyncContextManager[Session]:
        """Waits for room. `alone` asks that no other episode share its process."""


def as_reward(text: str) -> float:
    """The number that a function's result spells."""
    try:
        value = float({"true": "1", "false": "0"}.get(text, text))
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise ValueError(f"returned {text[:40]!r}, which is not a finite number")
    return value
