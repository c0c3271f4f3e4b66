"""This module writes a reply as OpenAI's Responses API does."""

import itertools
import secrets
import time
from collections.abc import Callable
from typing import Any

from rollout.server.errors import Refusal
from rollout.server.protocol import Chat, Message, ToolCall
from rollout.server.reply import CONTENT, LOGPROBS, REASONING, Delta, Done
from rollout.server.response_input import ResponseRequest
from rollout.server.wire import Json, costs, server_sent

# A delta's field maps to its item's id prefix, the item's fields, and the fields of the item's content part.
_ITEMS: dict[str, tuple[str, Json, Json]] = {
    REASONING: ("rs", {"type": "reasoning", "summary": []}, {"type": "reasoning_text"}),
    CONTENT: ("msg", {"type": "message", "role": "assistant"}, {"type": "output_text", "annotations": []}),
}


class ResponseWriter:
    def __init__(
        self, asked: ResponseRequest, chat: Chat, model: str, on_reply: Callable[[Json, Message], None]
    ) -> None:
        """`on_reply` gets the response and its message, before the client does."""
        self._chat, self._digits = chat, secrets.token_hex(16)
        self._on_reply, self._numbers = on_reply, itertools.count()
        self._output: list[Json] = []
        self._open: str | None = None  # This field's item is being written.
        echoed = {"instructions", "previous_response_id", "store", "max_output_tokens", "tools", "tool_choice"}
        echoed |= {"parallel_tool_calls", "temperature", "top_p", "text", "metadata"}
        self._response: Json = asked.model_dump(include=echoed) | {
            "id": f"resp_{self._digits}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "status": "in_progress",
            "output": self._output,
            **dict.fromkeys(["error", "incomplete_details", "usage"]),
        }

    def start(self) -> str:
        return "".join(self._event(kind, response=self._response) for kind in ("created", "in_progress"))

    def add(self, index: int, event: Delta | Done) -> str:
        if isinstance(event, dict):
            return "".join(self._write(field, event) for field in (REASONING, CONTENT) if field in event)
        calls, cut = event.message.tool_calls or [], event.finish_reason == "length"
        lines = (
            "" if calls or event.message.content else self._switch(CONTENT)
        )  # A client must get an item to send back.
        lines += self._close("incomplete" if cut else "completed") + "".join(map(self._call, calls))
        self._response |= {"status": "incomplete" if cut else "completed", "end_reason": event.end_reason}
        self._response |= {"incomplete_details": {"reason": "max_output_tokens"} if cut else None}
        self._response["usage"] = _usage(event)
        self._on_reply(self._response, event.message)
        return lines

    def end(self) -> str:
        return self._event(self._response["status"], response=self._response)

    def fail(self, refusal: Refusal) -> str:
        error = {"code": "server_error" if refusal.status >= 500 else "invalid_prompt", "message": str(refusal)}
        return self._event("failed", response=self._response | {"status": "failed", "error": error})

    def whole(self) -> Json:
        return self._response

    def _write(self, field: str, delta: Delta) -> str:
        lines, logprobs = self._switch(field), {LOGPROBS: delta.get(LOGPROBS, [])} if field == CONTENT else {}
        (part,) = self._output[-1]["content"]
        part["text"] += delta[field]
        if logprobs:
            part[LOGPROBS] += logprobs[LOGPROBS]
        return lines + self._in_item(f"{part['type']}.delta", content_index=0, delta=delta[field], **logprobs)

    def _switch(self, field: str) -> str:
        if self._open == field:
            return ""
        prefix, item, part = _ITEMS[field]
        lines = self._close("completed") + self._begin(item | {"id": self._item_id(prefix), "content": []})
        part = part | {"text": ""} | ({LOGPROBS: []} if field == CONTENT else {})
        self._open = field
        self._output[-1]["content"].append(part)
        return lines + self._in_item("content_part.added", content_index=0, part=part)

    def _close(self, status: str) -> str:
        if not self._open:
            return ""
        self._open, (part,) = None, self._output[-1]["content"]
        written = {key: part[key] for key in ("text", LOGPROBS) if key in part}
        lines = self._in_item(f"{part['type']}.done", content_index=0, **written)
        return lines + self._in_item("content_part.done", content_index=0, part=part) + self._finish(status)

    def _call(self, call: ToolCall) -> str:
        tool = self._chat.tool(call.function.name)
        names = {"name": call.function.name}
        if tool.namespace:
            names = {"namespace": tool.namespace, "name": call.function.name.removeprefix(f"{tool.namespace}.")}
        if tool.custom:
            kind, prefix, field, text = "custom_tool_call", "ctc", "input", call.custom_input
        else:
            kind, prefix, field, text = "function_call", "fc", "arguments", str(call.function.arguments)
        lines = self._begin({"type": kind, "id": self._item_id(prefix), "call_id": call.id, **names, field: ""})
        lines += self._in_item(f"{kind}_{field}.delta", delta=text)
        self._output[-1][field] = text
        lines += self._in_item(f"{kind}_{field}.done", name=names["name"], **{field: text})
        return lines + self._finish("completed")

    def _item_id(self, prefix: str) -> str:
        return f"{prefix}_{self._digits}{len(self._output):04x}"

    def _begin(self, item: Json) -> str:
        self._output.append(item | {"status": "in_progress"})
        return self._event("output_item.added", output_index=len(self._output) - 1, item=self._output[-1])

    def _finish(self, status: str) -> str:
        self._output[-1]["status"] = status
        return self._event("output_item.done", output_index=len(self._output) - 1, item=self._output[-1])

    def _in_item(self, kind: str, **fields: Any) -> str:
        return self._event(kind, item_id=self._output[-1]["id"], output_index=len(self._output) - 1, **fields)

    def _event(self, kind: str, **fields: Any) -> str:
        name = f"response.{kind}"
        return server_sent({"type": name, "sequence_number": next(self._numbers), **fields}, name)


def _usage(done: Done) -> Json:
    turn = done.turn
    return {
        "input_tokens": done.prompt_tokens,
        "input_tokens_details": {"cached_tokens": done.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": turn.kv_positions,
        "output_tokens_details": {"reasoning_tokens": done.reasoning_tokens},
        "total_tokens": done.prompt_tokens + turn.kv_positions,
        **costs([done]),
    }
