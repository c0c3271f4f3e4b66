"""This module writes a reply as OpenAI's chat completions do."""

import secrets
import time
from typing import Any

from rollout.server.errors import Refusal
from rollout.server.protocol import Chat, ToolCall
from rollout.server.reply import CONTENT, LOGPROBS, REASONING, Delta, Done
from rollout.server.wire import Json, costs, server_sent


class Completion:
    def __init__(self, chat: Chat, model: str) -> None:
        self._chat = chat
        self._head = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time()), "model": model}
        self._logprobs: list[list[Json]] = [[] for _ in range(chat.n)]
        self._done: dict[int, Done] = {}

    def start(self) -> str:
        return "".join(self._chunk(index, {"role": "assistant", CONTENT: ""}) for index in range(self._chat.n))

    def add(self, index: int, event: Delta | Done) -> str:
        if isinstance(event, dict):
            texts = {field: text for field, text in event.items() if field != LOGPROBS}
            self._logprobs[index] += event.get(LOGPROBS, [])
            return self._chunk(index, texts, **({LOGPROBS: {CONTENT: event[LOGPROBS]}} if LOGPROBS in event else {}))
        self._done[index] = event
        calls = [{"index": number, **self._call(call)} for number, call in enumerate(event.message.tool_calls or ())]
        chunks = [self._chunk(index, {"tool_calls": [call]}) for call in calls]
        return "".join(chunks) + self._chunk(index, {}, **_ending(event))

    def end(self) -> str:
        with_usage = self._chat.stream_options and self._chat.stream_options.include_usage
        return (self._line(usage=self._usage()) if with_usage else "") + "data: [DONE]\n\n"

    def fail(self, refusal: Refusal) -> str:
        return server_sent(refusal.body())

    def whole(self) -> Json:
        choices = []
        for index, done in sorted(self._done.items()):
            message = done.message.model_dump(include={"role", CONTENT, REASONING}, exclude_none=True)
            if done.message.tool_calls:
                message |= {
                    CONTENT: message[CONTENT] or None,
                    "tool_calls": [*map(self._call, done.message.tool_calls)],
                }
            logprobs = {LOGPROBS: {CONTENT: self._logprobs[index]}} if self._chat.logprobs else {}
            choices.append({"index": index, "message": message, **logprobs, **_ending(done)})
        return self._head | {"object": "chat.completion", "choices": choices, "usage": self._usage()}

    def _call(self, call: ToolCall) -> Json:
        if not self._chat.tool(call.function.name).custom:
            return call.model_dump()
        return {"id": call.id, "type": "custom", "custom": {"name": call.function.name, "input": call.custom_input}}

    def _chunk(self, index: int, delta: Json, **more: Any) -> str:
        return self._line({"index": index, "finish_reason": None, "delta": delta, **more})

    def _line(self, *choices: Json, **more: Any) -> str:
        return server_sent(self._head | {"object": "chat.completion.chunk", "choices": choices, **more})

    def _usage(self) -> Json:
        first, choices = self._done[0], self._done.values()
        generated = sum(done.turn.kv_positions for done in choices)
        return {
            "prompt_tokens": first.prompt_tokens,
            "prompt_tokens_details": {"cached_tokens": first.cached_tokens},
            "completion_tokens": generated,
            "completion_tokens_details": {"reasoning_tokens": sum(done.reasoning_tokens for done in choices)},
            "total_tokens": first.prompt_tokens + generated,
            **costs(choices),
        }


def _ending(done: Done) -> Json:
    return {"finish_reason": done.finish_reason, "end_reason": done.end_reason}
