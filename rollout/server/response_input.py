"""A request to OpenAI's Responses API is another way to write a chat."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from pydantic import BaseModel, Field, PositiveInt, field_validator, model_validator

from hybridlink.config.loader import validate
from rollout.server.errors import Refusal
from rollout.server.protocol import Body, Chat, Effort, Items, JsonObject, Message, as_text
from rollout.server.reply import CONTENT, REASONING
from rollout.server.store import Store
from rollout.server.wire import Json

_CALLS, _OUTPUTS = ("function_call", "custom_tool_call"), ("function_call_output", "custom_tool_call_output")
_ID_DIGITS = 32  # An item's id begins with these digits of its response's.


class Item(BaseModel):
    type: Literal[
        "message",
        "reasoning",
        "function_call",
        "function_call_output",
        "custom_tool_call",
        "custom_tool_call_output",
        "item_reference",
    ] = "message"
    id: str | None = None
    role: str | None = None
    content: str = ""
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: str = "{}"
    input: str = ""
    output: str = ""

    @model_validator(mode="before")
    @classmethod
    def _bare_id_is_a_reference(cls, values: Any) -> Any:
        is_bare = isinstance(values, dict) and values.keys() - {"type"} == {"id"} and not values.get("type")
        return values | {"type": "item_reference"} if is_bare else values

    @field_validator("content", "output", mode="before")
    @classmethod
    def _as_text(cls, content: Any) -> Any:
        return as_text(content)


@dataclass(frozen=True)
class _Stored:
    client: object
    messages: list[Message]  # These go up to the end of the response, without its instructions.
    output: list[Json]


class ResponseStore:
    """Recent responses are kept for `previous_response_id` and `item_reference`. Only their own client finds them."""

    def __init__(self, max_bytes: int, max_responses: int) -> None:
        self._responses = Store[_Stored](max_bytes, lambda part: 1000 + len(ascii(part)), max_responses)

    def put(self, response_id: str, client: object, messages: list[Message], output: list[Json]) -> None:
        self._responses.put(response_id, _Stored(client, messages, output), [*messages, output])

    def messages(self, response_id: str, client: object) -> list[Message]:
        if stored := self._find(response_id, client):
            return stored.messages
        raise _not_stored(response_id, "previous_response_not_found", "previous_response_id")

    def item(self, item_id: str, client: object) -> Item:
        stored = self._find(f"resp_{item_id.partition('_')[2][:_ID_DIGITS]}", client)
        for item in stored.output if stored else ():
            if item["id"] == item_id:
                return Item(**item)
        raise _not_stored(item_id, "item_not_found", "input")

    def _find(self, response_id: str, client: object) -> _Stored | None:
        stored = self._responses.get(response_id)
        return stored if stored and stored.client == client else None


def _not_stored(name: str, code: str, param: str) -> Refusal:
    advice = "send the earlier items in `input` (--stored-responses, --max-stored-bytes)"
    return Refusal(f"`{param}`: {name[:60]!r} is not stored for this key and `user`; {advice}", 400, code, param)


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

    def chat(self, store: ResponseStore, client: object) -> Chat:
        """Translate the request. Its instructions, if any, become the first message."""
        instructions = [{"role": "system", "content": self.instructions}] if self.instructions else []
        earlier = [] if self.previous_response_id is None else store.messages(self.previous_response_id, client)
        items = [store.item(item.id or "", client) if item.type == "item_reference" else item for item in self.input]
        choice = self.tool_choice
        if isinstance(choice, dict) and isinstance(allowed := choice.get("tools"), list):
            choice = choice | {"tools": self._chat_tools(allowed)}
        values = self.model_dump(include={*Body.model_fields}) | {
            "messages": [*instructions, *earlier, *_messages(items)],
            "max_completion_tokens": self.max_output_tokens,
            "logprobs": bool(self.top_logprobs) or "message.output_text.logprobs" in self.include,
            "tools": self._chat_tools(self.tools),
            "tool_choice": _nested(choice),
            "response_format": _nested(self.text.format),
            "reasoning_effort": self.reasoning.effort,
        }
        return validate(Chat, values, "request")

    def _chat_tools(self, tools: list[Any]) -> list[Any]:
        """The model sees a namespace's tools as `namespace.name`. A namespace without `tools` names a declared one."""
        declared, flat = {str(tool.get("name")): tool for tool in self.tools if tool.get("type") == "namespace"}, []
        for tool in tools:
            if not (isinstance(tool, dict) and tool.get("type") == "namespace"):
                flat.append(_nested(tool))
                continue
            members = tool.get("tools") or declared.get(str(tool.get("name")), {}).get("tools", [])
            if not (isinstance(members, list) and all(isinstance(member, dict) for member in members)):
                raise Refusal("a namespace's `tools` should be a list of tools", param="tools")
            for member in members:
                flat.append(_nested(member | {"namespace": tool.get("name")}) | {"namespace": tool.get("name")})
        return flat


def _nested(value: Any) -> Any:
    """A chat has under the name of a type the fields that a response has beside it."""
    if not (isinstance(value, dict) and isinstance(kind := value.get("type"), str)):
        return value
    return {"type": kind, kind: value | {"name": _full_name(value.get("namespace"), value.get("name"))}}


def _full_name(namespace: Any, name: Any) -> Any:
    return f"{namespace}.{name}" if namespace and name else name


def _messages(items: list[Item]) -> list[Json]:
    """The items of one response become one message again."""
    messages: list[Json] = []
    for item in items:
        if item.type in _OUTPUTS:
            messages.append({"role": "tool", "content": item.output, "tool_call_id": item.call_id})
        elif item.type == "message" and item.role != "assistant":
            messages.append({"role": item.role, "content": item.content})
        else:
            goes_on = messages and messages[-1]["role"] == "assistant"
            if not goes_on or (item.type == "message" and not item.id and messages[-1][CONTENT]):
                messages.append({"role": "assistant", CONTENT: "", REASONING: "", "tool_calls": []})
            if item.type in _CALLS:
                arguments = item.arguments if item.type == "function_call" else {"input": item.input}
                function = {"name": _full_name(item.namespace, item.name), "arguments": arguments}
                messages[-1]["tool_calls"].append({"id": item.call_id, "function": function})
            else:
                messages[-1][REASONING if item.type == "reasoning" else CONTENT] += item.content
    return messages
