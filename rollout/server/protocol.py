"""These models validate the part of OpenAI's chat request that we serve."""

from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import AfterValidator, BaseModel, Field, PositiveInt, field_validator, model_validator

from hybridlink.model.messages import join_parts, read_arguments

T = TypeVar("T")
Items = Annotated[list[T], Field(fail_fast=True)]  # An error for each of 500,000 items would stall all streams.
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max", "text"]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_Stop = Annotated[str, Field(max_length=256)]  # The engine looks for each after every token.
_DEEPEST = 64  # JSON may nest this deep. The code that handles a schema is recursive.


def _is_shallow(value: dict[str, Any]) -> dict[str, Any]:
    level: list[Any] = [value]
    for _ in range(_DEEPEST):
        containers = (part for part in level if isinstance(part, dict | list))
        level = [item for part in containers for item in (part.values() if isinstance(part, dict) else part)]
        if not level:
            return value
    raise ValueError(f"nested more than {_DEEPEST} levels deep")


JsonObject = Annotated[dict[str, Any], AfterValidator(_is_shallow)]


class Body(BaseModel):
    """Both routes take these fields. Unknown keys are ignored, as they do not change the answer."""

    # These keys would change the answer, so they are refused unless they have one of these harmless values.
    unsupported: ClassVar[dict[str, tuple[Any, ...]]] = {
        "functions": ([],),
        "logit_bias": ({},),
        # The rest are vLLM's extensions.
        "min_p": (0,),
        "min_tokens": (0,),
        "ignore_eos": (False,),
        "stop_token_ids": ([],),
        "bad_words": ([],),
        "use_beam_search": (False,),
        "structured_outputs": ({},),
        "continue_final_message": (False,),
    }

    stream: bool | None = None
    temperature: float | None = Field(default=None, ge=0, le=2)
    top_p: float | None = Field(default=None, ge=0, le=1)
    top_k: int | None = Field(default=None, ge=-1)  # As in vLLM, -1 and 0 turn it off.
    repetition_penalty: float | None = Field(default=None, gt=0, allow_inf_nan=False)
    frequency_penalty: _Penalty | None = None
    presence_penalty: _Penalty | None = None
    seed: int | None = None
    stop: Items[_Stop] = Field(default_factory=list, max_length=16)
    top_logprobs: int | None = Field(default=None, ge=0, le=20)
    parallel_tool_calls: bool = True
    answer_tags: bool | None = None  # It replaces the server's option.
    confidence: float | None = Field(default=None, ge=0, le=1)
    enable_thinking: bool | None = None
    chat_template_kwargs: JsonObject = Field(default_factory=dict)
    row: JsonObject = Field(default_factory=dict)  # The environment's `reset` gets these columns.
    from_text: bool = False  # If the conversation's thoughts are gone, it goes on from its messages alone.
    # Each of these tells one client from another.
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
        return {key: value for key, value in values.items() if value is not None}  # A null asks for the default.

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

    @model_validator(mode="before")
    @classmethod
    def _custom_as_function(cls, values: Any) -> Any:
        if not (isinstance(values, dict) and isinstance(custom := values.get("custom"), dict)):
            return values
        arguments = {"input": custom.get("input", "")}
        return {"id": values.get("id"), "function": {"name": custom.get("name"), "arguments": arguments}}

    @property
    def custom_input(self) -> str:
        """A custom tool gets this text. Arguments that are not its one string are passed on as their JSON."""
        text = (arguments := read_arguments(self.function.arguments)).get("input")
        return text if isinstance(text, str) and len(arguments) == 1 else str(self.function.arguments)


class Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str = ""
    reasoning_content: str | None = None  # It only tells conversations apart. The model never reads it.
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
    custom: bool = Field(default=False, exclude=True)  # The client takes a call of it as free text.
    namespace: str | None = Field(default=None, exclude=True)  # The function's name then begins with this and a dot.

    @model_validator(mode="before")
    @classmethod
    def _custom_as_function(cls, values: Any) -> Any:
        """The model sees a custom tool as a function of one string, with any grammar in its description."""
        if not (isinstance(values, dict) and isinstance(custom := values.get("custom"), dict)):
            return values
        text = {"type": "string", "description": "The tool's input."}
        match custom.get("format"):
            case {"definition": str(grammar)} | {"grammar": {"definition": str(grammar)}}:
                text["description"] = f"The tool's input, in this grammar:\n{grammar}"
        parameters = {"type": "object", "properties": {"input": text}, "required": ["input"]}
        function = custom | {"parameters": parameters | {"additionalProperties": False}}
        return values | {"type": "function", "function": function, "custom": True}


class AllowedTools(BaseModel):
    mode: Literal["auto", "required"]
    tools: Items[Tool]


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
    max_completion_tokens: PositiveInt | None = None  # It counts text tokens and latent steps.
    max_tokens: PositiveInt | None = None  # This is the same field's older name.
    n: int = Field(default=1, ge=1, le=128)
    logprobs: bool = False
    tools: Items[Tool] = Field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] = "auto"
    allowed_tools: AllowedTools | None = None  # A `tool_choice` that is an object is read into this field.
    response_format: ResponseFormat = ResponseFormat()
    reasoning_effort: Effort | PositiveInt | None = None

    @model_validator(mode="before")
    @classmethod
    def _choice_as_allowed_tools(cls, values: Any) -> Any:
        if not (isinstance(values, dict) and isinstance(choice := values.get("tool_choice"), dict)):
            return values
        allowed = choice.get("allowed_tools", {"mode": "required", "tools": [choice]})
        mode = allowed.get("mode") if isinstance(allowed, dict) else None
        return values | {"tool_choice": mode, "allowed_tools": allowed}

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        names = {tool.function.name for tool in self.tools}
        if len(names) < len(self.tools):
            raise ValueError("two tools have the same name")
        for tool in self.allowed_tools.tools if self.allowed_tools else ():
            if tool.function.name not in names:
                raise ValueError(f"`tool_choice` names {tool.function.name!r}, which is not in `tools`")
        if self.must_call and not self.callable:
            raise ValueError("`tool_choice` requires a call, and there are no `tools`")
        if self.top_logprobs and not self.logprobs:
            raise ValueError("`top_logprobs` needs `logprobs`")
        return self

    @property
    def sampling(self) -> dict[str, float]:
        """These sampling settings replace the server's."""
        asked = self.model_dump(include={"temperature", "top_p", "repetition_penalty"}, exclude_none=True)
        if self.top_p == 0:  # Only the likeliest token is left.
            return asked | {"top_p": 1.0, "top_k": 1}
        return asked if self.top_k is None else asked | {"top_k": max(self.top_k, 0)}

    def tool(self, name: str) -> Tool:
        return next(tool for tool in self.tools if tool.function.name == name)

    @property
    def callable(self) -> list[Function]:
        """`tool_choice` lets the model call these tools of the client."""
        allowed = {tool.function.name for tool in (self.allowed_tools or self).tools if self.tool_choice != "none"}
        return [tool.function for tool in self.tools if tool.function.name in allowed]

    @property
    def must_call(self) -> bool:
        return self.tool_choice == "required"

    @property
    def must_not_call(self) -> bool:
        return self.tool_choice == "none" and bool(self.tools)

    @property
    def reply_schema(self) -> dict[str, Any] | None:
        wanted = self.response_format
        if wanted.type == "text":
            return None
        return wanted.json_schema.definition if wanted.json_schema else {"type": "object"}
