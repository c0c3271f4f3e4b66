"""The JSON schemas under which the chat format shows HybridLink's own tools."""

from collections.abc import Iterable
from typing import Any

from hybridlink.markup import PLAIN_PARAMETERS
from tools.base import Tool
from tools.plugins.tool import PluginTool
from tools.sandbox.python import PythonTool
from tools.search.tool import SearchTool

BUILT_IN = {tool.name: tool.description for tool in (PythonTool, SearchTool)}


def tool_schemas(tools: Iterable[str | Tool]) -> list[dict[str, Any]]:
    """Of names, only the built-in tools' are known."""
    schemas = []
    for tool in tools:
        name, description = (tool, BUILT_IN.get(tool)) if isinstance(tool, str) else (tool.name, tool.description)
        texts = [PLAIN_PARAMETERS[name]] if name in PLAIN_PARAMETERS else []
        parameters = {"type": "object", "properties": {key: {"type": "string"} for key in texts}, "required": texts}
        if isinstance(tool, PluginTool):
            description, parameters = tool.summary, dict(tool.schema)
        if description is not None:
            function = {"name": name, "description": description, "parameters": parameters}
            schemas.append({"type": "function", "function": function})
    return schemas
