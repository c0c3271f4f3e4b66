"""A prompt shows tools by their JSON schemas, and a checkpoint stores the schemas that it was trained with."""

from collections.abc import Iterable, Sequence
from typing import Any

from hybridlink.errors import InputError
from hybridlink.markup import PLAIN_PARAMETERS
from tools.base import Schema, Tool, tool_schema
from tools.plugins.tool import PluginTool
from tools.sandbox.python import PythonTool
from tools.search.tool import SearchTool

BUILT_IN = {tool.name: tool.description for tool in (PythonTool, SearchTool)}
_MOST_STORED = 64  # Data with more tools than this teaches a model to read any schema.


def tool_schemas(tools: Iterable[str | Tool]) -> list[Schema]:
    """Return the schema of each tool. Only built-in tool names resolve to schemas; other names are skipped."""
    schemas = []
    for tool in tools:
        name, description = (tool, BUILT_IN.get(tool)) if isinstance(tool, str) else (tool.name, tool.description)
        if isinstance(tool, PluginTool):
            schemas.append(tool.schema)
        elif description is not None:
            texts = [PLAIN_PARAMETERS[name]] if name in PLAIN_PARAMETERS else []
            properties = {key: {"type": "string"} for key in texts}
            schemas.append(
                tool_schema(name, description, {"type": "object", "properties": properties, "required": texts})
            )
    return schemas


def schemas_to_store(shown: Iterable[Schema]) -> tuple[Schema, ...]:
    """Pick `AgentConfig.tool_schemas` from all the schemas that the training prompts show, repeats included.

    A tool that training shows under several schemas is left out, because the model depends on none of them.
    """
    by_name: dict[str, Schema | None] = {}
    for schema in shown:
        if by_name.setdefault(_name(schema), schema) != schema:
            by_name[_name(schema)] = None
        if len(by_name) > _MOST_STORED:
            return ()
    return tuple(filter(None, by_name.values()))


def as_trained(schemas: Iterable[Schema], trained: Sequence[Schema]) -> list[Schema]:
    """Return `schemas` in the wording and the order of training, wherever a tool still has the same parameters.

    A small model stops calling a tool whose description has changed.
    """
    places = {_name(schema): place for place, schema in enumerate(trained)}
    shown = []
    for schema in sorted(schemas, key=lambda schema: places.get(_name(schema), len(trained))):
        known = trained[places[_name(schema)]] if _name(schema) in places else schema
        shown.append(known if _signature(known) == _signature(schema) else schema)
    return shown


def check_schemas(schemas: Iterable[Schema], trained: Sequence[Schema]) -> None:
    """Refuse a tool that would reject the calls which the checkpoint has learnt to make."""
    learnt = {_name(schema): _signature(schema) for schema in trained}
    for schema in schemas:
        if (known := learnt.get(name := _name(schema))) is None or name in PLAIN_PARAMETERS:
            continue
        given = _signature(schema)
        gone = [f"has no parameter {key!r}" for key in known if key not in given]
        added = [f"requires {key!r}" for key, (required, _) in given.items() if required and key not in known]
        if faults := gone + added:
            raise InputError(
                f"the model was trained to call {name}({', '.join(known)}), but the given tool {faults[0]}; "
                "give it those parameters, or another name"
            )


def _name(schema: Schema) -> str:
    return schema["function"]["name"]


def _signature(schema: Schema) -> dict[str, tuple[bool, Any]]:
    """Map each parameter to whether it is required and to its `enum`, on which all schema generators agree."""
    parameters = schema["function"].get("parameters") or {}
    required = parameters.get("required") or ()
    return {
        key: (key in required, value.get("enum") if isinstance(value, dict) else None)
        for key, value in (parameters.get("properties") or {}).items()
    }
