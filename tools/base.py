"""What every tool looks like to the engine."""

from dataclasses import dataclass
from typing import Any, Literal, Protocol

# `error` and `timeout` are the model's doing; `failed` means that the tool itself broke.
Status = Literal["ok", "error", "timeout", "failed"]


class ToolUnavailable(ValueError):
    """A tool cannot do what the job needs on this machine. Raised before any work starts."""


@dataclass(frozen=True)
class ToolResult:
    text: str
    status: Status = "ok"


class Tool(Protocol):
    """A blocking callable that is safe to use from several threads.

    Tools named `python` and `search` get the plain text between their tags. Any other gets the `arguments` object of
    a JSON call, so its description should name those arguments.
    """

    name: str
    description: str

    def __call__(self, argument: Any) -> ToolResult: ...
