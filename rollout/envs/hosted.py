"""A problem's episode: in the user's environment, which runs outside this process, or with the agent's tools alone."""

import asyncio
import functools
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from hybridlink.data.problems import Problem
from hybridlink.episode import Episode, Prompt
from hybridlink.markup import Call
from hybridlink.model.messages import reply_text
from hybridlink.utils.console import log
from rollout.engine.sequence import Request, Sequence
from rollout.envs.environment import Environment
from rollout.envs.loop import AgentLoop, RolloutCoroutine
from rollout.envs.rollout import run_episode
from tools.base import ToolResult
from tools.environments.base import EnvironmentFailed, Schema, Session, SessionLost
from tools.environments.environments import Environments
from tools.output import cut_middle, hide_secrets

T = TypeVar("T")
# From a question or messages, and the schemas of the tools to show, to the first request.
FirstRequest = Callable[[str | list[dict[str, Any]], list[Schema] | None], Request]
_RESTARTS = 2  # after which an episode gets a process of its own, though it was never a suspect


class HostedEnvironment(Environment):
    """One session. Calls of tools that it does not have go to `others`."""

    def __init__(self, environments: Environments, row: dict[str, Any], others: Environment, alone: bool) -> None:
        name, self._row = environments.choose(row)
        self._environments, self._others = environments, others
        self._context = environments.providers[name].session(alone)
        self.description = environments.descriptions[name]
        self.tools = [*dict.fromkeys([*self.description.tool_names, *others.tools])]
        self._session: Future[Session] = Future()
        self._holding = environments.submit(self._hold())

    def reset(self) -> Future[str | None]:
        return self._ask("reset", lambda session: session.reset(self._row))

    def call(self, call: Call) -> Future[ToolResult]:
        if call.tool not in self.description.tool_names:
            return self._others.call(call)
        arguments = call.arguments
        if isinstance(call.argument, str):  # the text between <search> tags is the first argument, whatever its name
            schema = self.description.tools[self.description.tool_names.index(call.tool)]["function"]
            arguments = dict.fromkeys([*schema["parameters"].get("properties", ())][:1], call.argument)

        async def run(session: Session) -> ToolResult:
            result, limit = await session.call(call.tool, arguments), self._environments.limits.max_output_chars
            return ToolResult(cut_middle(hide_secrets(result.text), limit), result.status)

        return self._ask(call.tool, run)

    def respond(self, turn: Episode) -> Future[str | None]:
        if not self.description.responds:
            return super().respond(turn)
        reply = reply_text(turn)
        return self._ask("respond", lambda session: session.respond(reply))

    def reward(self, episode: Episode) -> Future[float | None]:
        if not self.description.gives_reward:
            return super().reward(episode)
        return self._ask("get_reward", lambda session: session.get_reward())

    def close(self) -> None:
        self._holding.cancel()

    async def _hold(self) -> None:
        """One task opens the session and closes it, as anyio's cancel scopes demand."""
        self._session.set_running_or_notify_cancel()
        try:
            async with self._context as session:
                self._session.set_result(session)
                await asyncio.Event().wait()
        except Exception as error:
            if not self._session.done():
                self._session.set_exception(error)

    def _ask(self, what: str, request: Callable[[Session], Awaitable[T]]) -> Future[T]:
        async def ask() -> T:
            try:
                return await request(await asyncio.wrap_future(self._session))
            except SessionLost:
                raise
            except Exception as error:
                raise EnvironmentFailed(hide_secrets(f"{what}: {str(error) or type(error).__name__}")) from None

        return self._environments.submit(ask())


def problem_episode(
    loop: AgentLoop,
    environments: Environments | None,
    problem: Problem,
    first_request: FirstRequest,
    offered: list[Schema] | None,
    on_turn: Callable[[Sequence], None] = lambda _: None,
) -> RolloutCoroutine:
    """If the environment breaks, the episode has a `failure`.

    `offered` are the loop's own tools, if the prompt is to show them. `on_turn` is told of each sequence as it begins.
    """
    if environments is None:
        on_turn(sequence := loop.submit(first_request(problem.prompt(), offered)))
        yield [sequence]
        return sequence.episode()

    def begin(opening: str) -> Request:
        own = environment.description
        others = [tool for tool in offered or () if tool["function"]["name"] not in own.tool_names]
        new = [tool for tool in own.tools if tool["function"]["name"] not in taught]
        return first_request(problem.prompt(opening), [*others, *new])

    def note(sequence: Sequence) -> None:
        turns[:] = [sequence]
        on_turn(sequence)

    # In the paper's format these are in the system prompt, as the checkpoint was trained to see them.
    taught = config.tools if (config := loop.model.agent_config) and config.format == "paper" else ()
    alone, restarts = False, 0
    while True:
        environment = HostedEnvironment(environments, problem.row, loop.default_environment, alone)
        turns: list[Sequence] = []
        try:
            return (yield from run_episode(loop, environment, begin, environments.limits.max_replies, note))
        except EnvironmentFailed as error:
            if alone or not isinstance(error, SessionLost):
                _warn(failure := " ".join(str(error).split())[:300])
                so_far = turns[0].segments if turns else [Prompt([], problem.question)]
                return Episode([*so_far], "invalid:environment", failure=failure)
            restarts += 1
            alone = error.suspect or restarts > _RESTARTS


@functools.lru_cache(256)
def _warn(failure: str) -> None:
    """Once for each reason: a broken environment fails every episode in the same way."""
    log.warning("The environment failed in %s", failure)
