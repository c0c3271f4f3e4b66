"""A refused request gets an error in the shape that OpenAI's clients expect."""

from typing import Any

from hybridlink.errors import InputError


class Refusal(InputError):
    """Clients tell one kind of refusal from another by its `code`. `param` names the field that is at fault."""

    def __init__(self, message: str, status: int = 400, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


def context_exceeded(positions: int, context: int) -> Refusal:
    """LangChain, pydantic-ai and LiteLLM look for this code and these phrases before they shorten a history."""
    message = (
        f"This model's maximum context length is {context} tokens. The input exceeds the context window: the messages "
        f"and tools take {positions} tokens or more, and the reply needs one too."
    )
    return Refusal(message, code="context_length_exceeded", param="messages")
