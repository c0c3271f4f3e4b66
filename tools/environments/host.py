"""This script holds an instance of the user's class for each live episode, and serves them over stdin and stdout.

Like `function_host`, it imports nothing of ours by name, so that the user's folder may come first on the path.
"""

import asyncio
import contextlib
import functools
import inspect
import math
import os
import pickle
import runpy
import signal
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

_host = runpy.run_path(str(Path(__file__).parents[1] / "function_host.py"))
_NOT_TOOLS = ("reset", "get_reward", "respond")
_GRACE_SECONDS = 3


def _public_methods(instance: Any) -> list[str]:
    """List the methods on the class, as TRL does, so that no property is evaluated."""
    return [name for name, _ in inspect.getmembers(type(instance), inspect.isfunction) if not name.startswith("_")]


def _describe(factory: Callable[[], Any]) -> dict[str, Any]:
    instance = factory()
    methods = _public_methods(instance)
    if "reset" not in methods:
        raise TypeError("an environment needs a `reset` method")
    tools = [name for name in methods if name not in _NOT_TOOLS]
    named = [arg for arg in _parameters(instance.reset) if arg.kind not in (arg.VAR_KEYWORD, arg.VAR_POSITIONAL)]
    return {
        "tools": [_host["Function"](getattr(instance, name)).tool_schema(name) for name in tools],
        "gives_reward": "get_reward" in methods,
        "responds": "respond" in methods,
        "required_columns": tuple(arg.name for arg in named if arg.default is arg.empty),
    }


def _parameters(method: Callable[..., Any]) -> list[inspect.Parameter]:
    return list(inspect.signature(method).parameters.values())


def _accepted(function: Callable[..., Any], values: dict[str, Any]) -> dict[str, Any]:
    """Return the values that the function's parameters name, or all of them if it takes `**kwargs`."""
    parameters = _parameters(function)
    if any(arg.kind is arg.VAR_KEYWORD for arg in parameters):
        return values
    return {arg.name: values[arg.name] for arg in parameters if arg.name in values}


@functools.cache
def _reward_function(reference: str) -> Callable[..., Any]:
    file, _, name = reference.rpartition(":")
    sys.path.append(os.path.dirname(file))
    return _host["load_object"](file, name, "function")


def _text(value: Any) -> str:
    """TRL also lets a method return a list of content blocks."""
    blocks = value if isinstance(value, list) else []
    if blocks and all(isinstance(block, dict) and block.keys() == {"type", "text"} for block in blocks):
        return "\n".join(str(block["text"]) for block in blocks)
    return _host["as_text"](value)


class _Episode:
    """An episode's sync methods all run on one thread, as sqlite3 demands. Its async methods share the event loop."""

    def __init__(self, factory: Callable[[], Any]) -> None:
        self._factory, self._thread = factory, ThreadPoolExecutor(1)
        self._instance: Any = None

    async def describe(self) -> dict[str, Any]:
        return await self._run(_describe, self._factory)

    async def reset(self, row: dict[str, Any]) -> str | None:
        self._instance = await self._run(self._factory)
        opening = await self._run(functools.partial(self._instance.reset, **_accepted(self._instance.reset, row)))
        return None if opening is None else _text(opening)

    async def call(self, name: str, arguments: dict[str, Any]) -> tuple[str, str]:
        """As in TRL, the model is shown whatever a tool raises, and the episode goes on."""
        try:
            return _text(await self._run(_host["checked"](getattr(self._instance, name)), arguments)), "ok"
        except Exception as error:
            return _host["error_text"](error), "error"

    async def respond(self, reply: str) -> str | None:
        message = await self._run(self._instance.respond, reply)
        if not isinstance(message, str | None):
            raise TypeError(f"it should return text or None, not {type(message).__name__}")
        return message and _text(message)

    async def get_reward(self) -> str:
        return _text(await self._run(self._instance.get_reward))

    async def run_reward(self, reference: str, arguments: dict[str, Any]) -> str:
        """Call a TRL reward function that takes `environments`. It runs here, where the instance lives."""
        function = await self._run(_reward_function, reference)
        values = _accepted(function, arguments | {"environments": [self._instance]})
        return _host["as_text"](await self._run(_host["call_reward"], function, values))

    def close(self) -> None:
        self._thread.submit(setattr, self, "_instance", None)  # `__del__` then runs on that thread too.
        self._thread.shutdown(wait=False)

    async def _run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        value = await asyncio.wrap_future(self._thread.submit(_without_stop_iteration, function, *arguments))
        return await value if inspect.isawaitable(value) else value


def _without_stop_iteration(function: Callable[..., Any], *arguments: Any) -> Any:
    """Convert StopIteration, which an asyncio future cannot hold: it would never be done."""
    try:
        return function(*arguments)
    except StopIteration as error:
        raise RuntimeError("StopIteration") from error


class _Server:
    """A request is (episode, method, arguments, seconds). It gets `started`, and then `done`, `raised` or `timeout`."""

    def __init__(self, file: str, name: str, timeout: float) -> None:
        self._file, self._timeout = file, timeout
        self._requests, self._replies = _host["take_standard_streams"]()
        self._episodes: dict[int, _Episode] = {}
        try:
            self._factory = _host["load_object"](file, name, "class")
        except BaseException as error:
            self._send(None, "raised", _host["fault_in"](file, error))
            raise SystemExit from None
        self._send(None, "done", None)

    async def serve(self) -> None:
        tasks = {asyncio.create_task(self._heartbeat())}
        with contextlib.suppress(EOFError):
            while True:
                key, method, arguments, seconds = await asyncio.to_thread(pickle.load, self._requests)
                if method != "close":
                    tasks.add(task := asyncio.create_task(self._answer(key, method, arguments, seconds)))
                    task.add_done_callback(tasks.discard)
                elif key in self._episodes:
                    self._episodes.pop(key).close()
        os.killpg(0, signal.SIGKILL)  # The worker is gone. This also ends hung threads and child processes.

    async def _answer(self, key: int, method: str, arguments: tuple[Any, ...], seconds: float) -> None:
        if key not in self._episodes:
            self._episodes[key] = _Episode(self._factory)
        self._send(key, "started", None)
        try:
            async with asyncio.timeout(seconds) as limit:
                self._send(key, "done", await getattr(self._episodes[key], method)(*arguments))
        except BaseException as error:  # Even `sys.exit` ends only its own episode.
            self._send(key, "timeout" if limit.expired() else "raised", _host["fault_in"](self._file, error))

    async def _heartbeat(self) -> None:
        """If a call blocks the event loop or keeps the GIL beyond its time, the alarm ends the process."""
        while True:
            signal.alarm(math.ceil(self._timeout) + _GRACE_SECONDS)
            await asyncio.sleep(0.5)

    def _send(self, *message: Any) -> None:
        data = pickle.dumps(message)
        self._replies.write(len(data).to_bytes(8) + data)
        self._replies.flush()


if __name__ == "__main__":
    sys.path.insert(0, os.path.dirname(sys.argv[1]))
    asyncio.run(_Server(sys.argv[1], sys.argv[2], float(sys.argv[3])).serve())
