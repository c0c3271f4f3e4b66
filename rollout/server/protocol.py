"""The part of OpenAI's chat request that we serve."""

from typing import Any, Literal, Self

from pydantic import BaseModel, Field, PositiveInt, field_validator, model_validator

# Keys that would change the answer if they were heeded, each with the values that ask for nothing.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "n": (1,),
    "stop": ([],),
    "tools": ([],),
    "functions": ([],),
    "logprobs": (False,),
    "logit_bias": ({},),
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "response_format": ({"type": "text"},),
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


class Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant"]
    content: str

    @field_validator("content", mode="before")
    @classmethod
    def _as_text(cls, content: Any) -> Any:
        if not isinstance(content, list):
            return "" if content is None else content
        if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
            raise ValueError("only text is supported")
        return "".join(part["text"] for part in content)


class StreamOptions(BaseModel):
    include_usage: bool = False


class Chat(BaseModel):
    messages: list[Message] = Field(min_length=1)
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    temperature: float | None = Field(default=None, ge=0, le=2)
    top_p: float | None = Field(default=None, gt=0, le=1)
    top_k: int | None = Field(default=None, ge=-1)  # as in vLLM, -1 and 0 turn it off
    repetition_penalty: float | None = Field(default=None, gt=0, allow_inf_nan=False)
    seed: int | None = None
    max_completion_tokens: PositiveInt | None = None  # forward passes
    max_tokens: PositiveInt | None = None  # its older name

    @model_validator(mode="before")
    @classmethod
    def _nothing_ignored(cls, values: Any) -> Any:
        for key, harmless in _UNSUPPORTED.items() if isinstance(values, dict) else ():
            if values.get(key) not in (None, *harmless):
                raise ValueError(f"`{key}` is not supported" + "; tools run on the server" * (key == "tools"))
        return values

    @model_validator(mode="after")
    def _takes_turns(self) -> Self:
        roles = [message.role for message in self.messages[self.system is not None :]]
        if roles != ["user", *["assistant", "user"] * (len(roles) // 2)]:
            raise ValueError("after an optional system message, messages go user, assistant, ..., user")
        return self

    @property
    def sampling(self) -> dict[str, float]:
        """The settings that replace the server's."""
        asked = self.model_dump(include={"temperature", "top_p", "repetition_penalty"}, exclude_none=True)
        return asked if self.top_k is None else asked | {"top_k": max(self.top_k, 0)}

    @property
    def system(self) -> str | None:
        return self.messages[0].content if self.messages[0].role in ("system", "developer") else None

    @property
    def turns(self) -> list[str]:
        """Questions and replies by turns, ending with a question."""
        return [message.content for message in self.messages[self.system is not None :]]
