"""The rules limit a turn's tool calls, whether a local model or an evaluation's remote endpoint makes them."""

from collections import Counter
from collections.abc import Collection, Iterable

from hybridlink.config.generation import Rules
from hybridlink.episode import EndReason
from hybridlink.markup import Call
from tools.base import ToolResult

_CAP_NOTICE = "No more calls to this tool are allowed. Answer with what you have."


class CallLimits:
    def __init__(self, rules: Rules) -> None:
        self._rules, self._calls, self._rounds = rules, Counter[str](), 1

    def admit(self, calls: Iterable[Call], tools: Collection[str]) -> list[ToolResult | None] | EndReason:
        """Return each call's refusal, with None for a call that may run, or else the reason why the turn ends."""
        rules, results = self._rules, list[ToolResult | None]()
        for call in calls:
            capped = self._calls.total() >= rules.max_tool_calls
            capped |= self._calls[call.tool] >= rules.max_calls_per_tool.get(call.tool, rules.max_tool_calls)
            if capped and rules.at_tool_cap == "end":
                return "tool_cap"
            self._calls[call.tool] += 1
            refusal = _CAP_NOTICE if capped else call.problem
            if not refusal and call.tool not in tools:
                refusal = f"There is no such tool. The tools are: {', '.join(tools)}."
            results.append(ToolResult(refusal, "error") if refusal else None)
        if self._rounds >= rules.max_turns:
            return "max_turns"
        self._rounds += 1
        return results
