"""With `--environment`, each conversation acts on a session of its own, which lasts from one request to the next."""

import contextlib
from collections import OrderedDict
from collections.abc import AsyncIterator
from typing import Any

from hybridlink.markup import Call
from rollout.envs.base import ToolEnvironment
from rollout.envs.problems import HostedEnvironment
from rollout.server.errors import Refusal
from tools.base import ToolResult
from tools.environments.base import EnvironmentFailed
from tools.environments.classes import ClassProvider
from tools.environments.environments import Environments


class Session(HostedEnvironment):
    """A session cannot go back, so a turn can be continued only while `calls` is what it was at that turn's end."""

    opening = ""  # `reset` returned this text.
    calls = 0
    busy = closed = False

    async def call(self, call: Call) -> ToolResult:
        self.calls += 1
        return await super().call(call)

    def close(self) -> None:
        self.closed = True
        super().close()

    @property
    def has_state(self) -> bool:
        """A session without state is as good as a new one."""
        return bool(self.opening or self.calls)


class Sessions:
    """The least recently used idle session is closed when too many are open. All methods run on the engine's loop."""

    def __init__(self, environments: Environments, tools: ToolEnvironment, max_open: int) -> None:
        self._environments, self._tools = environments, tools
        # Only a class's sessions share processes. Idle ones of any other kind must leave room for new ones.
        shared = all(isinstance(provider, ClassProvider) for provider in environments.providers.values())
        self._max_open = max_open if shared else min(max_open, environments.limits.processes)
        self._open: OrderedDict[Session, None] = OrderedDict()

    @contextlib.asynccontextmanager
    async def use(self, session: Session | None, row: dict[str, Any]) -> AsyncIterator[Session]:
        """Lend `session` to one request, or open a new one and reset it with the columns of `row`."""
        if session and session.busy:
            raise Refusal("another request of this conversation is using its environment", 409, "conversation_busy")
        is_new, session = session is None, session or Session(self._environments, row, self._tools)
        session.busy, self._open[session] = True, None
        self._open.move_to_end(session)
        self._evict()
        try:
            if is_new:
                session.opening = await session.reset() or ""
            yield session
        except EnvironmentFailed:
            session.close()
            raise
        finally:
            session.busy = False
            if session.closed or not session.has_state:
                self._close(session)
            self._evict()

    def _evict(self) -> None:
        idle = [session for session in self._open if not session.busy]
        for session in idle[: max(len(self._open) - self._max_open, 0)]:
            self._close(session)

    def _close(self, session: Session) -> None:
        del self._open[session]
        session.close()
