"""Every tool has this interface."""

import functools
import logging
from dataclasses import dataclass
from typing import Any, Literal, Protocol

# `error` and `timeout` are the model's doing; `failed` means that the tool itself broke.
Status = Literal["ok", "error", "timeout", "failed"]
Schema = dict[str, Any]  # {"type": "function", "function": {"name": ..., "description": ..., "parameters": ...}}
PLAIN_TOOLS = ("python", "search")  # These take plain text. Every other tool is called as <tool>{JSON}</tool>.


class ToolUnavailable(ValueError):
    """A tool cannot do what the job needs on this machine. It is raised before any work starts."""


class CallFailed(Exception):
    """A tool call has no result, and the model gets this message instead."""

    def __init__(self, message: str, status: Status = "failed") -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True)
class ToolResult:
    text: str
    status: Status = "ok"


class Tool(Protocol):
    """A tool is a blocking callable that is safe to use from several threads.

    Tools named `python` and `search` get the plain text between their tags. Any other gets the `arguments` object of
    a JSON call, so its description should name those arguments.
    """

    name: str
    description: str

    def __call__(self, argument: Any) -> ToolResult: ...


def tool_schema(name: str, description: str, parameters: dict[str, Any]) -> Schema:
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


@functools.lru_cache(256)
def report_failure(tool: str, reason: str) -> None:
    """Log each reason only once, because a dead service fails every call in the same way."""
    logging.getLogger("hybridlink.tools").warning("The %s tool failed: %r", tool, reason[:300])
