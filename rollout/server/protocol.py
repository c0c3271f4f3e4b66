"""The part of OpenAI's chat request that we serve."""

from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import AfterValidator, BaseModel, Field, PositiveInt, field_validator, model_validator

from hybridlink.model.messages import join_parts

T = TypeVar("T")
Items = Annotated[list[T], Field(fail_fast=True)]  # an error for each of 500,000 items would hold up all streams
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max", "text"]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_Stop = Annotated[str, Field(max_length=256)]  # the engine looks for each after every token
_DEEPEST = 64  # levels of JSON; what handles a schema recurses through it


def _is_shallow(value: dict[str, Any]) -> dict[str, Any]:
    level: list[Any] = [value]
    for _ in range(_DEEPEST):
        containers = [one.values() if isinstance(one, dict) else one for one in level if isinstance(one, dict | list)]
        level = [item for container in containers for item in container]
    if level:
        raise ValueError(f"nested more than {_DEEPEST} levels deep")
    return value


JsonObject = Annotated[dict[str, Any], AfterValidator(_is_shallow)]


class Body(BaseModel):
    """A request's body. Keys that it does not know are ignored, as they do not change the answer."""

    # Keys that would change the answer if they were heeded, each with the values that ask for nothing.
    unsupported: ClassVar[dict[str, tuple[Any, ...]]] = {
        "functions": ([],),
        "logit_bias": ({},),
        # vLLM's extensions
        "min_p": (0,),
        "min_tokens": (0,),
        "ignore_eos": (False,),
        "stop_token_ids": ([],),
        "bad_words": ([],),
        "use_beam_search": (False,),
        "structured_outputs": ({},),
        "continue_final_message": (False,),
        "chat_template_kwargs": ({},),
    }

    stream: bool | None = None
    temperature: float | None = Field(default=None, ge=0, le=2)
    top_p: float | None = Field(default=None, gt=0, le=1)
    top_k: int | None = Field(default=None, ge=-1)  # as in vLLM, -1 and 0 turn it off
    repetition_penalty: float | None = Field(default=None, gt=0, allow_inf_nan=False)
    frequency_penalty: _Penalty | None = None
    presence_penalty: _Penalty | None = None
    seed: int | None = None
    stop: Items[_Stop] = Field(default_factory=list, max_length=16)
    top_logprobs: int | None = Field(default=None, ge=0, le=20)
    parallel_tool_calls: bool = True
    answer_tags: bool | None = None  # in place of the server's option
    # Each tells one client from another.
    user: str | None = None
    safety_identifier: str | None = None
    cache_salt: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _nothing_ignored(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        for key, harmless in cls.unsupported.items():
            if values.get(key) not in (None, *harmless):
                raise ValueError(f"`{key}` is not supported")
        return {key: value for key, value in values.items() if value is not None}  # null asks for the default

    @field_validator("stop", mode="before")
    @classmethod
    def _as_list(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop


class FunctionCall(BaseModel):
    name: str
    arguments: str | JsonObject = "{}"


class ToolCall(BaseModel):
    id: str | None = None
    type: Literal["function"] = "function"
    function: FunctionCall


class Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str = ""
    reasoning_content: str | None = None  # only tells conversations apart; the model never reads it
    tool_calls: Items[ToolCall] | None = None
    tool_call_id: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _has_something(cls, values: Any) -> Any:
        if isinstance(values, dict) and "content" not in values and values.get("role") != "assistant":
            raise ValueError("'content' is missing")
        return values

    @field_validator("content", mode="before")
    @classmethod
    def _as_text(cls, content: Any) -> Any:
        return as_text(content)


def as_text(content: Any) -> Any:
    if not isinstance(content, list):
        return "" if content is None else content
    if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
        raise ValueError("only text is supported")
    return join_parts(content)


class Function(BaseModel):
    name: str = Field(pattern=r"^[A-Za-z0-9_.:/-]{1,128}$")
    description: str | None = None
    parameters: JsonObject | None = None

    @field_validator("parameters")
    @classmethod
    def _can_be_read(cls, parameters: JsonObject | None) -> JsonObject | None:
        """Calls are parsed against these in the decode step, where a surprise would cost the whole batch."""
        required = (parameters or {}).get("required") or []
        if not (isinstance(required, list) and all(isinstance(name, str) for name in required)):
            raise ValueError("`required` should list names")
        return parameters


class Tool(BaseModel):
    type: Literal["function"] = "function"
    function: Function


class JsonSchema(BaseModel):
    definition: JsonObject = Field(alias="schema")


class ResponseFormat(BaseModel):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: JsonSchema | None = None

    @model_validator(mode="after")
    def _has_its_schema(self) -> Self:
        if self.type == "json_schema" and not self.json_schema:
            raise ValueError("'json_schema' is missing")
        return self


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class Chat(Body):
    messages: Items[Message] = Field(min_length=1)
    stream_options: StreamOptions | None = None
    max_completion_tokens: PositiveInt | None = None  # forward passes
    max_tokens: PositiveInt | None = None  # its older name
    n: int = Field(default=1, ge=1, le=128)
    logprobs: bool = False
    tools: Items[Tool] = Field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] | Tool = "auto"
    response_format: ResponseFormat = ResponseFormat()
    reasoning_effort: Effort | PositiveInt | None = None

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        names = [tool.function.name for tool in self.tools]
        if len({*names}) < len(names):
            raise ValueError("two tools have the same name")
        if isinstance(self.tool_choice, Tool) and self.tool_choice.function.name not in names:
            raise ValueError(f"`tool_choice` names {self.tool_choice.function.name!r}, which is not in `tools`")
        if self.tool_choice == "required" and not names:
            raise ValueError("`tool_choice` requires a call, and there are no `tools`")
        if self.top_logprobs and not self.logprobs:
            raise ValueError("`top_logprobs` needs `logprobs`")
        return self

    @property
    def sampling(self) -> dict[str, float]:
        """The settings that replace the server's."""
        asked = self.model_dump(include={"temperature", "top_p", "repetition_penalty"}, exclude_none=True)
        return asked if self.top_k is None else asked | {"top_k": max(self.top_k, 0)}

    @property
    def callable(self) -> list[Function]:
        """The client's tools that `tool_choice` leaves the model."""
        functions = [] if self.tool_choice == "none" else [tool.function for tool in self.tools]
        chosen = self.tool_choice.function.name if isinstance(self.tool_choice, Tool) else None
        return [function for function in functions if chosen in (None, function.name)]

    @property
    def must_call(self) -> bool:
        return self.tool_choice not in ("auto", "none")

    @property
    def must_not_call(self) -> bool:
        return self.tool_choice == "none" and bool(self.tools)

    @property
    def reply_schema(self) -> dict[str, Any] | None:
        wanted = self.response_format
        if wanted.type == "text":
            return None
        return wanted.json_schema.definition if wanted.json_schema else {"type": "object"}
