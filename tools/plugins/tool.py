"""A `PluginTool` presents a user's function or an MCP server's tool to the engine and the prompt."""

import json
from collections.abc import Callable, Mapping
from typing import Any

from tools.base import PLAIN_TOOLS, Schema, ToolResult, ToolUnavailable, report_failure
from tools.output import cut_middle, hide_secrets


class PluginTool:
    def __init__(self, schema: Schema, call: Callable[[dict[str, Any]], ToolResult], limit: int) -> None:
        """`limit` is the most characters of output that the model gets."""
        function = schema["function"]
        self.name, self.schema, self._call, self._limit = function["name"], schema, call, limit
        parameters, required = function["parameters"].get("properties", {}), function["parameters"].get("required", [])
        self._first = next(iter([*required, *parameters]), "")
        summary = " ".join(function["description"].strip().partition("\n\n")[0].split())
        self.description = summary.rstrip(".") or f"calls {self.name}"
        if self.name not in PLAIN_TOOLS:
            listed = (_parameter(key, value, key in required) for key, value in parameters.items())
            self.description += f". Arguments: {', '.join(listed) or 'none'}"

    def __call__(self, argument: str | dict[str, Any]) -> ToolResult:
        result = self._call({self._first: argument} if isinstance(argument, str) else argument)
        text = cut_middle(hide_secrets(result.text), self._limit)
        if result.status == "failed":
            report_failure(self.name, text)
        return ToolResult(text, result.status)


def local_tool(function: Callable[..., Any], limit: int) -> PluginTool:
    """Wrap a function that runs in this process, and therefore has no time limit."""
    from tools.function_host import Function

    if not getattr(function, "__name__", "").isidentifier():
        raise ToolUnavailable(f"{function!r} has no name that a model could call it by")
    checked = Function(function)
    return PluginTool(checked.tool_schema(function.__name__), lambda given: ToolResult(*checked(given)), limit)


def _parameter(name: str, schema: Any, required: bool) -> str:
    schema = schema if isinstance(schema, Mapping) else {}
    notes = [_kind(schema), "" if required else "optional", " ".join(schema.get("description", "").split())]
    return f"{name} ({'; '.join(filter(None, notes))})" if any(notes) else name


def _kind(schema: Mapping[str, Any]) -> str:
    if "enum" in schema:
        return " or ".join(json.dumps(value, ensure_ascii=False) for value in schema["enum"])
    kind = schema.get("type", [_kind(option) for option in schema.get("anyOf", [])])
    return kind if isinstance(kind, str) else " or ".join(filter(None, kind))
