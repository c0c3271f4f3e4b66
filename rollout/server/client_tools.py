"""The HTTP client is an environment: a call of its tool ends the response, and its next request has the result."""

from collections.abc import Collection

from hybridlink.markup import Call
from rollout.envs.base import CallDeferred, Environment
from rollout.server.protocol import Message
from tools.base import ToolResult

Answers = list[tuple[Call, ToolResult]]
_ONE_AT_A_TIME = ToolResult("Not run. Make one call at a time.", "error")


class ClientEnvironment(Environment):
    """The model may call the client's tools `names`, and the tools `server_names` of the environment `server`."""

    def __init__(
        self, server: Environment, server_names: Collection[str], names: Collection[str], answers: Answers
    ) -> None:
        """`answers` are for the calls with which the last response ended."""
        self.names, self._server, self._answers = names, server, [*answers]
        self.tools = [*server_names, *names]

    async def call(self, call: Call) -> ToolResult:
        if self._answers and self._answers[0][0] is call:
            return self._answers.pop(0)[1]
        if call.tool in self.names:
            raise CallDeferred
        return await self._server.call(call)


def answers_in(messages: list[Message], calls: list[tuple[str | None, Call]]) -> Answers:
    """Pair each call with its result. Return nothing unless the messages are those results and nothing else.

    A call without an id was kept from a client that takes one call at a time.
    """
    results = {message.tool_call_id: ToolResult(message.content) for message in messages if message.role == "tool"}
    if len(results) != len(messages) or results.keys() != {call_id for call_id, _ in calls if call_id}:
        return []
    return [(call, results[call_id] if call_id else _ONE_AT_A_TIME) for call_id, call in calls]
