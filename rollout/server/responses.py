"""OpenAI's Responses API, as another way to write a chat and to read its reply."""

import itertools
import secrets
import time
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, ClassVar, Literal

from pydantic import BaseModel, Field, PositiveInt, field_validator

from hybridlink.config.loader import validate
from hybridlink.errors import InputError
from rollout.server.job import Done
from rollout.server.protocol import Body, Chat, Effort, Items, JsonObject, Message, ToolCall, as_text
from rollout.server.reply import CONTENT, LOGPROBS, REASONING, Delta
from rollout.server.wire import Json, server_sent


class Item(BaseModel):
    type: Literal["message", "reasoning", "function_call", "function_call_output"] = "message"
    id: str | None = None
    role: str | None = None
    content: str = ""
    call_id: str | None = None
    name: str | None = None
    arguments: str = "{}"
    output: str = ""

    @field_validator("content", "output", mode="before")
    @classmethod
    def _as_text(cls, content: Any) -> Any:
        return as_text(content)


class Reasoning(BaseModel):
    effort: Effort | PositiveInt | None = None


class TextOptions(BaseModel):
    format: JsonObject | None = None


class ResponseRequest(Body):
    unsupported: ClassVar = Body.unsupported | {"background": (False,), "conversation": (), "prompt": ()}

    input: Items[Item] = Field(default_factory=list)
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    max_output_tokens: PositiveInt | None = None
    tools: Items[JsonObject] = Field(default_factory=list)
    tool_choice: str | JsonObject = "auto"
    text: TextOptions = TextOptions()
    reasoning: Reasoning = Reasoning()
    include: Items[str] = Field(default_factory=list)
    metadata: JsonObject = Field(default_factory=dict)

    @field_validator("input", mode="before")
    @classmethod
    def _as_items(cls, given: Any) -> Any:
        return [{"role": "user", "content": given}] if isinstance(given, str) else given

    def chat(self, earlier: list[Message]) -> Chat:
        """Its instructions, if any, are the first message."""
        instructions = [{"role": "system", "content": self.instructions}] if self.instructions else []
        values = self.model_dump(include={*Body.model_fields}) | {
            "messages": [*instructions, *earlier, *_messages(self.input)],
            "max_completion_tokens": self.max_output_tokens,
            "logprobs": bool(self.top_logprobs) or "message.output_text.logprobs" in self.include,
            "tools": [_nested(tool, "function") for tool in self.tools],
            "tool_choice": _nested(self.tool_choice, "function"),
            "response_format": _nested(self.text.format, "json_schema"),
            "reasoning_effort": self.reasoning.effort,
        }
        return validate(Chat, values, "request")


def _nested(value: Any, kind: str) -> Any:
    """A chat has under the name of a type what a response has beside it."""
    return {"type": kind, kind: value} if isinstance(value, dict) and value.get("type") == kind else value


def _messages(items: list[Item]) -> list[Json]:
    """The items of one response become one message again."""
    messages: list[Json] = []
    for item in items:
        if item.type == "function_call_output":
            messages.append({"role": "tool", "content": item.output, "tool_call_id": item.call_id})
        elif item.type == "message" and item.role != "assistant":
            messages.append({"role": item.role, "content": item.content})
        else:
            goes_on = messages and messages[-1]["role"] == "assistant"
            if not goes_on or (item.type == "message" and not item.id and messages[-1][CONTENT]):
                messages.append({"role": "assistant", CONTENT: "", REASONING: "", "tool_calls": []})
            if item.type == "function_call":
                function = {"name": item.name, "arguments": item.arguments}
                messages[-1]["tool_calls"].append({"id": item.call_id, "function": function})
            else:
                messages[-1][REASONING if item.type == "reasoning" else CONTENT] += item.content
    return messages


class Store:
    """The messages up to the end of each recent response, for `previous_response_id`."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._messages: OrderedDict[str, list[Message]] = OrderedDict()  # least recently used first

    def get(self, response_id: str | None) -> list[Message]:
        if response_id is None:
            return []
        if response_id not in self._messages:
            raise InputError(f"`previous_response_id`: {response_id[:60]!r} is not stored (--stored-responses)")
        self._messages.move_to_end(response_id)
        return self._messages[response_id]

    def put(self, response_id: str, messages: list[Message]) -> None:
        self._messages[response_id] = messages
        if len(self._messages) > self._capacity:
            self._messages.popitem(last=False)


# For each field of a delta: its item's id prefix and fields, and its content part's.
_ITEMS: dict[str, tuple[str, Json, Json]] = {
    REASONING: ("rs", {"type": "reasoning", "summary": []}, {"type": "reasoning_text"}),
    CONTENT: ("msg", {"type": "message", "role": "assistant"}, {"type": "output_text", "annotations": []}),
}


class ResponseWriter:
    def __init__(self, asked: ResponseRequest, model: str, on_reply: Callable[[str, Message], None]) -> None:
        """`on_reply` gets the response's id and its message, before the client does."""
        self._on_reply, self._numbers = on_reply, itertools.count()
        self._output: list[Json] = []
        self._open: str | None = None  # the field whose item is being written
        echoed = {"instructions", "previous_response_id", "store", "max_output_tokens", "tools", "tool_choice"}
        echoed |= {"parallel_tool_calls", "temperature", "top_p", "text", "metadata"}
        self._response: Json = asked.model_dump(include=echoed) | {
            "id": _new_id("resp"),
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
        lines = "" if calls or event.message.content else self._switch(CONTENT)  # a client sends back what it gets
        lines += self._close("incomplete" if cut else "completed") + "".join(map(self._call, calls))
        self._response |= {"status": "incomplete" if cut else "completed", "end_reason": event.end_reason}
        self._response |= {"incomplete_details": {"reason": "max_output_tokens"} if cut else None}
        self._response["usage"] = _usage(event)
        self._on_reply(self._response["id"], event.message)
        return lines

    def end(self) -> str:
        return self._event(self._response["status"], response=self._response)

    def fail(self, status: int, message: str) -> str:
        error = {"code": "server_error" if status >= 500 else "invalid_prompt", "message": message}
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
        lines = self._close("completed") + self._begin(item | {"id": _new_id(prefix), "content": []})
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
        name, arguments = call.function.name, call.function.arguments
        item = {"type": "function_call", "id": _new_id("fc"), "call_id": call.id, "name": name, "arguments": ""}
        lines = self._begin(item) + self._in_item("function_call_arguments.delta", delta=arguments)
        self._output[-1]["arguments"] = arguments
        lines += self._in_item("function_call_arguments.done", name=name, arguments=arguments)
        return lines + self._finish("completed")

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
        "output_tokens": turn.forward_passes,
        "output_tokens_details": {"reasoning_tokens": done.reasoning_passes},
        "total_tokens": done.prompt_tokens + turn.forward_passes,
        **{count: getattr(turn, count) for count in ("text_tokens", "latent_steps", "tool_calls")},
    }


def _new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(16)}"
