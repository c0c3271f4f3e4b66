"""The HTTP client as an environment: a call of its tool ends the response, and its next request has the result."""

from collections.abc import Collection
from concurrent.futures import Future

from hybridlink.markup import Call
from rollout.envs.environment import Environment, completed
from rollout.server.protocol import Message
from tools.base import ToolResult

Answers = list[tuple[Call, ToolResult]]
_ONE_AT_A_TIME = ToolResult("Not run. Make one call at a time.", "error")


class ClientEnvironment(Environment):
    """The client's `names` beside the tools of `server`. Of two with one name, the client's is meant."""

    def __init__(self, server: Environment, names: Collection[str], answers: Answers) -> None:
        """`answers` are for the calls with which the last response ended."""
        self.names, self._server, self._answers = names, server, [*answers]
        self.tools = [*dict.fromkeys([*server.tools, *names])]
        self.asked = False  # the episode waits for the client

    def call(self, call: Call) -> Future[ToolResult]:
        if self._answers and self._answers[0][0] is call:
            return completed(self._answers.pop(0)[1])
        if call.tool not in self.names:
            return self._server.call(call)
        self.asked = True
        return Future()


def answers_in(messages: list[Message], calls: list[tuple[str | None, Call]]) -> Answers:
    """Each call with its result, or none unless the messages are those results and nothing else.

    A call without an id was kept from a client that takes one at a time.
    """
    results = {one.tool_call_id: ToolResult(one.content) for one in messages if one.role == "tool"}
    if len(results) != len(messages) or results.keys() != {call_id for call_id, _ in calls if call_id}:
        return []
    return [(call, results[call_id] if call_id else _ONE_AT_A_TIME) for call_id, call in calls]
