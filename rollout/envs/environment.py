"""What an episode acts on: its tools, whoever answers its replies, and its reward."""

from collections.abc import Collection
from concurrent.futures import Future
from typing import TypeVar

from hybridlink.episode import Episode
from hybridlink.markup import Call
from tools.base import ToolResult

T = TypeVar("T")


class Environment:
    """By default it has no tools, says nothing and gives no reward.

    The loop calls these methods from the thread that steps the engine, so none may block: each returns a future, which
    a thread, a process or a later HTTP request completes. Meanwhile the episode keeps its KV cache and the others go
    on. An episode has one future open at a time, which is cancelled if the episode is dropped.
    """

    tools: Collection[str] = ()  # the loop answers a call of any other name with an error

    def reset(self) -> Future[str | None]:
        """Begin the episode. Any text is added to the first message."""
        return completed(None)

    def call(self, call: Call) -> Future[ToolResult]:
        """Run a tool. `EnvironmentFailed` ends the episode; the model gets any other error as a failed result."""
        raise NotImplementedError

    def respond(self, turn: Episode) -> Future[str | None]:
        """The user's next message after a finished turn, or None to end the episode."""
        return completed(None)

    def reward(self, episode: Episode) -> Future[float | None]:
        return completed(None)

    def close(self) -> None:
        """The episode is over, whether it ended, failed or was dropped."""


def completed(value: T) -> Future[T]:
    future: Future[T] = Future()
    future.set_result(value)
    return future
