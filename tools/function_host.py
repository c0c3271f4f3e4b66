"""This module calls a function with JSON arguments. As a script, it serves a file's function over stdin and stdout.

It imports nothing of ours, so that the user's folder may come first on the path, whatever its files are called.
"""

import asyncio
import contextlib
import functools
import importlib.util
import inspect
import json
import os
import pickle
import signal
import sys
import traceback
from collections.abc import Callable
from types import SimpleNamespace
from typing import IO, Any, Literal

from pydantic import ConfigDict, TypeAdapter, ValidationError
from pydantic.json_schema import GenerateJsonSchema

_MAX_REPLY_CHARS = 1 << 20
_CONFIG = ConfigDict(coerce_numbers_to_str=True)
_TRL_AND_VERL = {"prompts", "completions", "completion_ids", "environments", "solution_str"}


class _KeywordSchema(GenerateJsonSchema):
    def arguments_schema(self, schema: Any) -> dict[str, Any]:
        """Arguments come by name, so `*args` stays empty. pydantic's own schema does not show a bare `**kwargs`."""
        named = self.kw_arguments_schema(schema["arguments_schema"], None)
        return named | {"additionalProperties": "var_kwargs_schema" in schema}


class Function:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    @functools.cached_property
    def parameters(self) -> dict[str, Any]:
        """The JSON schema of the arguments, which pydantic derives from the annotations."""
        return self._checked.json_schema(schema_generator=_KeywordSchema)

    @functools.cached_property
    def _checked(self) -> TypeAdapter:
        return TypeAdapter(self._function, config=_CONFIG)  # type: ignore[arg-type]

    def tool_schema(self, name: str) -> dict[str, Any]:
        """Describe the function as a tool, be it a plug-in, an `Agent`'s tool or an environment's method.

        The schema is the one that TRL shows. TRL refuses a function without a type and a description for every
        argument, and such a function gets pydantic's.
        """
        doc = inspect.getdoc(self._function) or ""
        if doc and ("Args:" in doc or not inspect.signature(self._function).parameters):  # This import takes seconds.
            from transformers.utils import chat_template_utils as utils

            with contextlib.suppress(utils.DocstringParsingException, utils.TypeHintParsingException):
                schema = utils.get_json_schema(self._function)
                return schema | {"function": schema["function"] | {"name": name}}
        return {"type": "function", "function": {"name": name, "description": doc, "parameters": self.parameters}}

    def __call__(self, arguments: dict[str, Any]) -> tuple[str, Literal["ok", "error", "failed"]]:
        """Return text and status. Wrong arguments and a ValueError are the model's error; all else is a failure."""
        try:
            value = self._checked.validate_python(arguments)
            return as_text(asyncio.run(value) if inspect.iscoroutine(value) else value), "ok"
        except Exception as error:
            return error_text(error), "error" if isinstance(error, ValueError) else "failed"


def checked(function: Callable[..., Any]) -> Callable[[dict[str, Any]], Any]:
    """Wrap a function so that it takes a dict of arguments, which are validated against its annotations."""
    return TypeAdapter(function, config=_CONFIG).validate_python  # type: ignore[arg-type]


def _as_reward(function: Callable[..., Any]) -> Callable[..., Any]:
    """Hide the annotations of a reward function in TRL's or verl's convention, since neither library checks them."""
    signature = inspect.signature(function)
    if not signature.parameters.keys() & _TRL_AND_VERL:
        return function

    def call(**values: Any) -> Any:
        return call_reward(function, values)

    bare = [parameter.replace(annotation=parameter.empty) for parameter in signature.parameters.values()]
    call.__signature__ = inspect.Signature(bare)  # type: ignore[attr-defined]
    return call


def call_reward(function: Callable[..., Any], values: dict[str, Any]) -> Any:
    """Call a reward function, with objects for those `values` that TRL's trainer gives.

    If the function logs anything, the result is a dict that has its `rewards` and those logs.
    """
    metrics: list[tuple[str, float]] = []
    columns: dict[str, Any] = {}
    trainer = {
        "trainer_state": SimpleNamespace(**values.get("trainer_state") or {}),
        "log_metric": lambda name, value: metrics.append((name, float(value))),
        "log_extra": lambda column, values: columns.update({column: values[0]}),
    }

    def with_logs(rewards: Any) -> Any:
        return {"rewards": rewards, "metrics": metrics, "columns": columns} if metrics or columns else rewards

    async def awaited() -> Any:
        return with_logs(await result)

    result = function(**{name: trainer.get(name, value) for name, value in values.items()})
    return awaited() if inspect.isawaitable(result) else with_logs(result)


def as_text(value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=_plain)
    if len(text) > _MAX_REPLY_CHARS:
        return text[: _MAX_REPLY_CHARS // 2] + text[-_MAX_REPLY_CHARS // 2 :]
    return str.__str__(text)  # Another process might not know a subclass of `str`.


def error_text(error: Exception) -> str:
    if not isinstance(error, ValidationError):
        return as_text(f"{type(error).__name__}: {error}")
    faults = (": ".join([*map(str, fault["loc"]), fault["msg"]]) for fault in error.errors())
    return as_text("; ".join(fault.removeprefix("Value error, ") for fault in faults))


def fault_in(file: str, error: BaseException) -> str:
    """Describe the error in one line, with its place in the user's file."""
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
    reason = f"{type(error).__name__}: {error}".splitlines()[0]
    return f"{file}{f', line {lines[-1]}' if lines else ''}: {reason}"


@functools.cache
def _objects(file: str) -> dict[str, Any]:
    """Run a Python file once, or read a `.pkl` file in which cloudpickle wrote a dict of objects."""
    if file.endswith(".pkl"):
        sys.path.insert(1, os.getcwd())  # A notebook's objects may refer to the modules beside it.
        with open(file, "rb") as stream:
            return pickle.load(stream)
    spec = importlib.util.spec_from_file_location("_hybridlink_plugin", file)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return vars(module)


def load_object(file: str, name: str, kind: Literal["function", "class"]) -> Any:
    """Load an object by name. Any callable but a class counts as a function, as some of TRL's rewards are objects."""
    found = (objects := _objects(file)).get(name)
    if not callable(found) or (kind == "function" and inspect.isclass(found)):
        is_kind = inspect.isclass if kind == "class" else inspect.isfunction
        names = ", ".join(key for key, value in objects.items() if is_kind(value))
        raise LookupError(f"no {kind} is called {name!r}; the file has {names or 'none'}")
    return found


def take_standard_streams() -> tuple[IO[bytes], IO[bytes]]:
    """Reserve stdin and stdout for requests and replies. The user's code then reads nothing, and prints to stderr."""
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    return requests, replies


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)  # numpy and torch values have `tolist`.


def _serve(file: str, name: str, patience: int, is_reward: bool) -> None:
    """Answer each line of stdin: a JSON object is a call's arguments, and `null` asks for the tool schema."""
    requests, replies = take_standard_streams()

    def send(reply: Any) -> None:
        replies.write(json.dumps(reply, default=str).encode() + b"\n")
        replies.flush()

    try:
        found = load_object(file, name, "function")
        function = Function(_as_reward(found) if is_reward else found)
        send({"parameters": function.parameters})
    except BaseException as error:
        return send({"error": fault_in(file, error)})
    for arguments in map(json.loads, requests):
        if arguments is None:
            send(function.tool_schema(name))
            continue
        signal.alarm(patience)  # The alarm ends a call that hangs after its caller was killed.
        result = function(arguments)
        signal.alarm(0)
        send(result)


if __name__ == "__main__":
    sys.path.insert(0, sys.argv[3])
    _serve(sys.argv[1], sys.argv[2], int(sys.argv[4]), sys.argv[5] == "True")
