"""An endpoint's turn stands in for the engine's `Sequence`, so that `run_episode` drives both in the same way."""

import json
import random
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

from hybridlink import markup
from hybridlink.episode import EndReason, Episode, Observation, Prompt, Segment, Text
from hybridlink.model.messages import Message
from hybridlink.utils.results import Record
from rollout.engine.call_limits import CallLimits
from rollout.engine.sequence import Mode, Request
from tools.base import ToolResult

_CUT_SHORT: dict[str, EndReason] = {"length": "budget", "content_filter": "stop"}  # The keys are finish reasons.


@dataclass(frozen=True)
class Reply(Text):
    """This is one reply of an endpoint. It has no token ids, and only the counts that its `usage` reports."""

    usage: Record = field(default_factory=dict)


class EndpointTurn:
    def __init__(self, request: Request, tools: Collection[str], after: "EndpointTurn | None") -> None:
        self.request, self._tools, self._limits = request, tools, CallLimits(request.rules)
        self.segments: list[Segment] = [*request.history, request.prompt]
        self.messages: list[Message] = [*(after.messages if after else ()), *_as_sent(request.prompt.messages)]
        self.mode, self.rng = Mode.TEXT, random.Random(request.seed)
        self.room = request.rules.budget  # The turn may still take this many completion tokens.
        self._end: EndReason | None = None
        self._error: Exception | None = None
        self._pending: list[tuple[str, markup.Call, ToolResult | None]] = []  # Each call has an id and any refusal.

    @property
    def call(self) -> markup.Call:
        return self._pending[0][1]

    def append_reply(self, message: Message, finish_reason: str | None, usage: Record) -> None:
        """Take an assistant's message. It is sent back whole, since an endpoint may need its own fields again."""
        entries = message.get("tool_calls") or []
        calls = [_read_call(entry["function"]) for entry in entries]
        for entry, call in zip(entries, calls, strict=True):
            if call.problem or not call.arguments:  # vLLM refuses a conversation whose arguments are not JSON.
                entry["function"]["arguments"] = "{}"
        self.messages.append({"content": ""} | message)
        reasoning = message.get("reasoning_content") or message.get("reasoning") or ""
        text = f"{markup.THINK}{reasoning.replace(markup.END_THINK, '')}{markup.END_THINK}" if reasoning else ""
        text += message.get("content", "") + "".join(markup.json_call(call.tool, call.arguments) for call in calls)
        self.segments.append(Reply([], text, usage=usage))
        self.room -= usage.get("completion_tokens", 0)
        if finish_reason in _CUT_SHORT or not calls:
            return self.finish(_CUT_SHORT.get(finish_reason or "", "eos"))
        refusals = self._limits.admit(calls, self._tools) if self.room > 0 else "budget"
        if isinstance(refusals, str):
            return self.finish(refusals)
        self._pending = [*zip((entry["id"] for entry in entries), calls, refusals, strict=True)]
        self._resume()

    def observe(self, result: ToolResult) -> None:
        """Take the result of `call`."""
        call_id, call, _ = self._pending.pop(0)
        self.messages.append({"role": "tool", "tool_call_id": call_id, "content": result.text})
        self.segments.append(Observation([], markup.wrap_result(result.text), call.tool, result.status, call))
        self._resume()

    def finish(self, reason: EndReason) -> None:
        self.mode, self._end = Mode.DONE, reason

    def fail(self, error: Exception) -> None:
        self.mode, self._error = Mode.DONE, error

    def follow_up(self, message: str) -> Prompt:
        return Prompt([], message, format="chat", messages=({"role": "user", "content": message},))

    def episode(self) -> Episode:
        if self._error:
            raise self._error
        return Episode([*self.segments], self._end)

    def _resume(self) -> None:
        self.mode = Mode.WAITING if self._pending else Mode.TEXT
        if self._pending and (refusal := self._pending[0][2]):
            self.observe(refusal)


def reported_costs(episode: Episode) -> Record:
    """Sum the counts of an endpoint's replies. A count is None unless every reply reports it."""
    usages = [reply.usage for reply in episode.segments if isinstance(reply, Reply)]
    usages = [{"text_tokens": usage.get("completion_tokens")} | usage for usage in usages]
    names = ("prompt_tokens", "text_tokens", "latent_steps", "merged_tokens", "forward_passes")
    costs: Record = {
        name: sum(usage[name] for usage in usages) if all(usage.get(name) is not None for usage in usages) else None
        for name in names
    }
    parts = costs["text_tokens"], costs["latent_steps"]
    return costs | {"kv_positions": None if None in parts else sum(parts)}


def _read_call(function: dict[str, Any]) -> markup.Call:
    try:
        arguments = json.loads(function.get("arguments") or "{}")
    except (ValueError, RecursionError):
        arguments = None
    if isinstance(arguments, dict):
        return markup.Call(function["name"], arguments, opening="<tool>")
    return markup.Call(function["name"], None, "The arguments are not a JSON object.", opening="<tool>")


def _as_sent(messages: Iterable[Message]) -> list[Message]:
    """Write a row's earlier turns as the API takes them, with arguments as JSON text and an id for each call."""
    sent, unanswered = [], list[str]()
    for number, message in enumerate(messages):
        calls = [
            call
            | {"id": f"call{number:03}{index:02}"}
            | {"function": call["function"] | {"arguments": json.dumps(call["function"]["arguments"])}}
            for index, call in enumerate(message.get("tool_calls", ()))
        ]
        unanswered += [call["id"] for call in calls]
        answered = {"tool_call_id": unanswered.pop(0)} if message["role"] == "tool" else {}
        plain = {"role": message["role"], "content": message["content"]}
        sent.append(plain | answered | ({"tool_calls": calls} if calls else {}))
    return sent
