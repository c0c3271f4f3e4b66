"""These parsers read the call syntaxes in which transformers' response parser loses whitespace, escapes or names.

A parser returns the calls in a text as (name, arguments), and raises ValueError if one of them is malformed.
"""

import ast
import contextlib
import functools
import json
import re
from collections.abc import Callable
from typing import Any

Parsed = list[tuple[str, dict[str, Any]]]
Parser = Callable[[str], Parsed]
_JSON_TYPES = {type(None): "null", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
_GEMMA_STRING = r'<\|"\|>(?P<string>.*?)<\|"\|>'
_PYTHON_NAME = r"[\w.:/-]+"


class Untyped(str):
    """This argument comes from a syntax that does not quote strings, so only the schema can tell its type."""


def typed(arguments: dict[str, Any], parameters: dict[str, Any]) -> dict[str, Any]:
    """Convert each text argument to the type that the JSON schema `parameters` gives it, following `$ref`s."""
    properties, converted = parameters.get("properties") or {}, {}
    for key, value in arguments.items():
        converted[key] = str(value) if isinstance(value, Untyped) else value
        if not isinstance(value, str) or key not in properties:
            continue
        types = _types(properties[key], parameters, set())
        if isinstance(value, Untyped) or (types and "string" not in types):
            with contextlib.suppress(ValueError):
                literal = _literal(value)
                if (kind := _JSON_TYPES.get(type(literal))) and (kind in types or "string" not in types):
                    converted[key] = literal
    return converted


def _types(schema: Any, root: dict[str, Any], seen: set[str]) -> set[str]:
    """Return the JSON types that `schema` names. `seen` holds the references that were followed already."""
    if not isinstance(schema, dict):
        return set()
    declared, values = schema.get("type"), _listed(schema.get("enum")) + [schema.get("const")] * ("const" in schema)
    types = {str(name) for name in ([declared] if isinstance(declared, str) else _listed(declared))}
    types |= {_JSON_TYPES.get(type(value), "string") for value in values}
    types |= {"integer"} if "number" in types else set()
    types |= {"null"} if schema.get("nullable") else set()
    options = [option for key in ("anyOf", "oneOf", "allOf") for option in _listed(schema.get(key))]
    if isinstance(reference := schema.get("$ref"), str) and reference not in seen and len(seen) < 32:
        seen.add(reference)
        target: Any = root
        for part in reference.split("/")[1:]:
            target = target.get(part.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
        options.append(target)
    return types.union(*(_types(option, root, seen) for option in options))


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _literal(text: str) -> Any:
    """Read a JSON value or a Python literal; templates write both."""
    try:
        try:
            value = json.loads(text)
        except ValueError:
            value = ast.literal_eval(text.strip())
        return json.loads(json.dumps(value, allow_nan=False))
    except (SyntaxError, TypeError, RecursionError, MemoryError) as error:
        raise ValueError("not a literal") from error


def _match(pattern: str, text: str, position: int) -> re.Match[str]:
    if not (found := re.compile(pattern, re.DOTALL).match(text, position)):
        raise ValueError("malformed call")
    return found


def _xml(head: str, argument: str, tail: str, text: str) -> Parsed:
    calls, position = [], 0
    while (position := text.find("<tool_call>", position)) >= 0:
        name, arguments = _match(head, text, position), dict[str, Any]()
        position = name.end()
        while found := re.compile(argument, re.DOTALL).match(text, position):
            arguments[found[1]], position = Untyped(found[2]), found.end()
        position = _match(tail, text, position).end()
        calls.append((name[1], arguments))
    return calls


def _gemma(text: str) -> Parsed:
    def as_json(found: re.Match[str]) -> str:
        return "null" if found[0] == "None" else json.dumps(found["key"] or found["string"])

    calls, position = [], 0
    while (position := text.find("<|tool_call>", position)) >= 0:
        call = _match(rf"<\|tool_call>call:([^\s{{]+)(\{{(?>{_GEMMA_STRING}|.)*?)<tool_call\|>", text, position)
        parts = rf"{_GEMMA_STRING}|(?<=[{{,])\s*+(?P<key>[^{{}}\[\],:<]++)(?=:)|None"
        calls.append((call[1], json.loads(re.sub(parts, as_json, call[2], flags=re.DOTALL))))
        position = call.end()
    return calls


def _pythonic(text: str, escaped: bool) -> Parsed:
    """Parse LFM's list of Python calls. Some of its templates do not escape the quotes and backslashes in a string."""
    body = _match(r".*?<\|tool_call_start\|>\s*\[(.*)\]\s*<\|tool_call_end\|>", text, 0)[1].strip()
    value_end = re.compile(rf",\s*{_PYTHON_NAME}=|\)(?:,\s*{_PYTHON_NAME}\(|\Z)")
    calls, position = [], 0
    while position < len(body):
        name, arguments = _match(rf",?\s*({_PYTHON_NAME})\(", body, position), dict[str, Any]()
        position = name.end()
        while not body.startswith(")", position):
            key = _match(rf",?\s*({_PYTHON_NAME})=", body, position)
            for end in value_end.finditer(body, key.end()):  # A value ends at the first place where it is complete.
                written = body[key.end() : end.start()]
                with contextlib.suppress(ValueError):
                    if escaped or not written.startswith(("'", '"')):
                        arguments[key[1]] = _literal(written.replace("\n", "\\n") if written[:1] == "'" else written)
                    else:
                        arguments[key[1]] = _match(r"(.)(.*)\1\Z", written, 0)[2]
                    position = end.start()
                    break
            else:
                raise ValueError("malformed call")
        calls.append((name[1], arguments))
        position += 1
    return calls


PARSERS: tuple[Parser, ...] = (
    # Qwen3-Coder, Qwen3.5 and Nemotron put one line break on each side of a value.
    functools.partial(
        _xml,
        r"<tool_call>\s*<function=([^\n>]+)>",
        r"\s*<parameter=([^\n>]+)>\n?(.*?)\n?</parameter>(?=\s*(?:<parameter=|</function>|</tool_call>))",
        r"\s*(?:</function>\s*)?</tool_call>",
    ),
    # GLM and Laguna put nothing around a value.
    functools.partial(
        _xml,
        r"<tool_call>([^<\s]+)",
        r"\s*<arg_key>([^<]+)</arg_key>\s*<arg_value>(.*?)</arg_value>(?=\s*(?:<arg_key>|</tool_call>))",
        r"\s*</tool_call>",
    ),
    _gemma,
    functools.partial(_pythonic, escaped=True),
    functools.partial(_pythonic, escaped=False),
)
