"""Calls a function with JSON arguments. As a script, it serves one function of a file over stdin and stdout.

It imports nothing of ours, so that the user's folder may come first on the path, whatever its files are called.
"""

import asyncio
import importlib.util
import inspect
import json
import os
import signal
import sys
import traceback
from collections.abc import Callable
from typing import Any, Literal

from pydantic import ConfigDict, TypeAdapter, ValidationError
from pydantic.json_schema import GenerateJsonSchema

_MAX_REPLY_CHARS = 1 << 20


class _KeywordSchema(GenerateJsonSchema):
    def arguments_schema(self, schema: Any) -> dict[str, Any]:
        """Arguments come by name, so `*args` stays empty. pydantic's own schema does not show a bare `**kwargs`."""
        named = self.kw_arguments_schema(schema["arguments_schema"], None)
        return named | {"additionalProperties": "var_kwargs_schema" in schema}


class Function:
    def __init__(self, function: Callable[..., Any]) -> None:
        config = ConfigDict(coerce_numbers_to_str=True)
        self._checked: TypeAdapter = TypeAdapter(function, config=config)  # type: ignore[arg-type]
        self.doc = inspect.getdoc(function) or ""
        self.schema = self._checked.json_schema(schema_generator=_KeywordSchema)

    def __call__(self, arguments: dict[str, Any]) -> tuple[str, Literal["ok", "error", "failed"]]:
        """Text and status. Wrong arguments and a ValueError are the caller's doing; anything else is a failure."""
        try:
            value = self._checked.validate_python(arguments)
            if inspect.iscoroutine(value):
                value = asyncio.run(value)
            return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=_plain), "ok"
        except ValidationError as errors:
            faults = (": ".join([*map(str, error["loc"]), error["msg"]]) for error in errors.errors())
            return "; ".join(fault.removeprefix("Value error, ") for fault in faults), "error"
        except Exception as error:
            return f"{type(error).__name__}: {error}", "error" if isinstance(error, ValueError) else "failed"


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)  # numbers and arrays of numpy and torch


def _load(file: str, name: str) -> Function:
    spec = importlib.util.spec_from_file_location("_hybridlink_plugin", file)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    if not inspect.isroutine(function := getattr(module, name, None)) and not hasattr(function, "__wrapped__"):
        names = ", ".join(key for key, value in vars(module).items() if inspect.isfunction(value))
        raise LookupError(f"no function is called {name!r}; the file has {names or 'none'}")
    return Function(function)  # type: ignore[arg-type]


def _serve(file: str, name: str, patience: int) -> None:
    requests, replies = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # what the function prints is a log
    try:
        function = _load(file, name)
    except BaseException as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
        reason = f"{type(error).__name__}: {error}".splitlines()[0]
        print(json.dumps({"error": f"{file}{f', line {lines[-1]}' if lines else ''}: {reason}"}), file=replies)
        return
    print(json.dumps({"doc": function.doc, "schema": function.schema}, default=str), file=replies)
    for request in requests:
        signal.alarm(patience)  # ends a call that hangs after its caller was killed
        text, status = function(json.loads(request))
        signal.alarm(0)
        if len(text) > _MAX_REPLY_CHARS:
            text = text[: _MAX_REPLY_CHARS // 2] + text[-_MAX_REPLY_CHARS // 2 :]
        print(json.dumps([text, status]), file=replies)


if __name__ == "__main__":
    sys.path.insert(0, sys.argv[3])
    _serve(sys.argv[1], sys.argv[2], int(sys.argv[4]))
