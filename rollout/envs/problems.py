"""A problem's episode runs in the user's environment, which lives outside this process, or with tools alone."""

import asyncio
import functools
import math
import weakref
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager
from typing import Any, TypeVar

from hybridlink.data.problems import Problem
from hybridlink.episode import Episode, Prompt
from hybridlink.errors import InputError
from hybridlink.markup import Call
from hybridlink.model.hybrid import HybridModel
from hybridlink.model.messages import reply_text
from hybridlink.utils.console import log
from rollout.engine.sequence import Request, Sequence
from rollout.envs.base import Environment, ToolEnvironment
from rollout.episode import Policy, Question, run_episode
from tools.base import Schema, ToolResult
from tools.environments.base import EnvironmentFailed, Session, SessionLost
from tools.environments.environments import Environments
from tools.output import cut_middle, hide_secrets

T = TypeVar("T")
# This builds the first request from a question or messages, and from the schemas of the tools to show.
FirstRequest = Callable[[Question, list[Schema] | None], Request]
# This runs when an episode is over, while its session is still open.
OnEnd = Callable[["HostedEnvironment", Episode], Awaitable[None]]
_RESTARTS = 2  # After this many restarts, an episode gets a process of its own.


class HostedEnvironment(Environment):
    """This is one session of a user's environment. Calls of tools that it lacks go to `others`."""

    def __init__(
        self,
        environments: Environments,
        row: dict[str, Any],
        others: ToolEnvironment,
        alone: bool = False,
        on_end: OnEnd | None = None,
    ) -> None:
        try:
            name, self._row = environments.choose(row)
        except ValueError as error:
            raise InputError(f"the row does not fit the environment: {error}") from None
        self._environments, self._others, self._on_end = environments, others, on_end
        self._description = environments.descriptions[name]
        self.tools = [*dict.fromkeys([*self._description.tool_names, *others.tools])]
        self._session: Future[Session] = Future()
        holding = environments.submit(_hold(environments.providers[name].session(alone), self._session))
        self._release = weakref.finalize(self, holding.cancel)  # A conversation may be dropped without `close`.

    def schemas(self, model: HybridModel) -> list[Schema]:
        """Return the schemas for a prompt. In the paper's format, the system prompt already has the trained tools."""
        own, config = self._description, model.agent_config
        trained = config.tools if config and config.format == "paper" else ()
        others = [tool for tool in self._others.schemas(model) or () if tool["function"]["name"] not in own.tool_names]
        return [*others, *(tool for tool in own.tools if tool["function"]["name"] not in trained)]

    async def reset(self) -> str | None:
        return await self._ask("reset", lambda session: session.reset(self._row))

    async def call(self, call: Call) -> ToolResult:
        if call.tool not in self._description.tool_names:
            return await self._others.call(call)
        arguments = call.arguments
        if isinstance(call.argument, str):  # The text between <search> tags is the first argument, whatever its name.
            schema = self._description.tools[self._description.tool_names.index(call.tool)]["function"]
            arguments = dict.fromkeys([*schema["parameters"].get("properties", ())][:1], call.argument)
        result = await self._ask(call.tool, lambda session: session.call(call.tool, arguments))
        text = cut_middle(hide_secrets(result.text), self._environments.limits.max_output_chars)
        return ToolResult(text, result.status)

    async def respond(self, turn: Episode) -> str | None:
        if not self._description.responds:
            return None
        reply = reply_text(turn)
        return await self._ask("respond", lambda session: session.respond(reply))

    async def reward(self, episode: Episode) -> float | None:
        reward = None
        if self._description.gives_reward:
            reward = await self._ask("get_reward", lambda session: session.get_reward())
        if self._on_end:
            await self._on_end(self, episode)
        return reward

    async def run_reward(self, reference: str, arguments: dict[str, Any], read: Callable[[str], T]) -> T:
        """Run a reward function in the process of a class's instance, and `read` what it returns."""

        async def run(session: Any) -> T:
            return read(await session.ask("run_reward", reference, arguments))

        return await self._ask(reference.rpartition(":")[2], run)

    def close(self) -> None:
        self._release()

    async def _ask(self, what: str, request: Callable[[Session], Awaitable[T]]) -> T:
        """Make a request on the environments' own event loop, where waiting never holds up a forward pass."""

        async def ask() -> T:
            return await request(await asyncio.wrap_future(self._session))

        try:
            return await asyncio.wrap_future(self._environments.submit(ask()))
        except SessionLost:
            raise
        except Exception as error:
            raise EnvironmentFailed(hide_secrets(f"{what}: {str(error) or type(error).__name__}")) from None


async def _hold(context: AbstractAsyncContextManager[Session], opened: Future[Session]) -> None:
    """One task opens a session and, once it is cancelled, closes it, as anyio's cancel scopes demand."""
    opened.set_running_or_notify_cancel()
    try:
        async with context as session:
            opened.set_result(session)
            await asyncio.sleep(math.inf)  # Unlike an event, a timer keeps this task from the garbage collector.
    except Exception as error:
        if not opened.done():
            opened.set_exception(error)


async def run_problem(
    engine: Policy,
    tools: ToolEnvironment,
    environments: Environments | None,
    problem: Problem,
    first_request: FirstRequest,
    on_end: OnEnd | None = None,
) -> Episode:
    """Run a problem's episode. It restarts if its session is lost, and has a `failure` if its environment breaks."""
    if environments is None:
        return await run_episode(engine, tools, first_request(problem.prompt(), tools.schemas(engine.model)))

    def begin(opening: str) -> Request:
        return first_request(problem.prompt(opening), env.schemas(engine.model))

    alone, restarts = False, 0
    while True:
        env = HostedEnvironment(environments, problem.row, tools, alone, on_end)
        turns: list[Sequence] = []
        try:
            return await run_episode(engine, env, begin, environments.limits.max_replies, on_turn=turns.append)
        except EnvironmentFailed as error:
            if alone or not isinstance(error, SessionLost):
                _warn_once(failure := " ".join(str(error).split())[:300])
                so_far = turns[-1].segments if turns else [Prompt([], problem.question)]
                return Episode([*so_far], "invalid:environment", failure=failure)
            restarts += 1
            alone = error.suspect or restarts > _RESTARTS


@functools.lru_cache(256)
def _warn_once(failure: str) -> None:
    """Each reason is logged once, because a broken environment fails every episode in the same way."""
    log.warning("The environment failed in %s", failure)
