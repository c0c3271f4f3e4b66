"""A class in TRL's convention runs in a few host processes that all live episodes share.

A call that hangs costs its episode, and its process takes no new ones. If a process dies, an episode is to blame when
it alone had a call running. The others start again, and those that had a call running then do so alone in a process.
"""

import asyncio
import contextlib
import itertools
import os
import pickle
import signal
import sys
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

from tools.base import ToolResult, ToolUnavailable
from tools.environments.base import Description, EnvironmentFailed, SessionLost, as_reward
from tools.output import hide_secrets
from tools.settings import EnvironmentLimits

_HOST = Path(__file__).with_name("host.py")
_LOAD_SECONDS = 600  # The file may load a model.
_SILENT_SECONDS = 15  # So long after a call's time limit, a process that can still run has ended itself.


class ClassProvider:
    def __init__(self, reference: str, limits: EnvironmentLimits) -> None:
        self._reference, self._limits = reference, limits
        self._shared: list[_Host] = []
        self._room_alone = asyncio.Semaphore(limits.processes)
        self._keys = itertools.count()

    async def describe(self) -> Description:
        if not os.path.isfile(file := self._reference.rpartition(":")[0]):
            raise ToolUnavailable(f"{file}: no such file")
        try:
            async with self.session() as session:
                return Description(**await session.ask("describe", seconds=_LOAD_SECONDS))
        except EnvironmentFailed as error:
            raise ToolUnavailable(hide_secrets(f"environment {Path(self._reference).name}: {error}")) from None

    @contextlib.asynccontextmanager
    async def session(self, alone: bool = False) -> AsyncIterator["_Session"]:
        async with self._room_alone if alone else contextlib.nullcontext():
            host = _Host(self._reference, self._limits.timeout, retired=True) if alone else self._least_busy()
            host.episodes.add(key := next(self._keys))
            try:
                yield _Session(host, key, self._limits.timeout)
            finally:
                host.release(key)

    def _least_busy(self) -> "_Host":
        self._shared = [host for host in self._shared if not host.retired]
        if len(self._shared) < self._limits.processes and all(host.episodes for host in self._shared):
            self._shared.append(_Host(self._reference, self._limits.timeout))
        return min(self._shared, key=lambda host: len(host.episodes))


class _Session:
    def __init__(self, host: "_Host", key: int, timeout: float) -> None:
        self._host, self._key, self._timeout = host, key, timeout

    async def reset(self, row: dict[str, Any]) -> str | None:
        return await self.ask("reset", row)

    async def call(self, name: str, arguments: dict[str, Any]) -> ToolResult:
        return ToolResult(*await self.ask("call", name, arguments))

    async def respond(self, reply: str) -> str | None:
        return await self.ask("respond", reply)

    async def get_reward(self) -> float:
        return as_reward(await self.ask("get_reward"))

    async def ask(self, method: str, *arguments: Any, seconds: float | None = None) -> Any:
        return await self._host.ask(self._key, method, arguments, seconds or self._timeout)


class _Host:
    """A host is one process. A `retired` host gets no new episodes, and is killed when its last one ends."""

    def __init__(self, reference: str, timeout: float, retired: bool = False) -> None:
        self.episodes: set[int] = set()
        self.retired = retired
        self._process: asyncio.subprocess.Process | None = None
        self._loaded = asyncio.Event()
        self._answers: dict[int, asyncio.Future[tuple[str, Any]]] = {}
        self._busy: set[int] = set()  # These episodes have a call that has started and not returned.
        self._load_error: str | None = None
        self._reader = asyncio.create_task(self._run(reference, timeout))
        self._reader.add_done_callback(lambda _: self._loaded.set())

    async def ask(self, key: int, method: str, arguments: tuple[Any, ...], seconds: float) -> Any:
        await self._loaded.wait()
        if not self._reader.done():
            answer = self._answers[key] = asyncio.get_running_loop().create_future()
            self._send(key, method, arguments, seconds)
            awaited: list[asyncio.Future[Any]] = [answer, self._reader]
            await asyncio.wait(awaited, timeout=seconds + _SILENT_SECONDS, return_when=asyncio.FIRST_COMPLETED)
            if answer.done():
                kind, value = answer.result()
                return self._result(kind, value, seconds)
            self.retired = True
            self._reader.cancel()
        if self._load_error:
            raise EnvironmentFailed(self._load_error)
        if self._busy == {key}:
            raise EnvironmentFailed(f"its process crashed, or was stuck for {seconds:g} s")
        raise SessionLost("its process ended", suspect=key in self._busy)

    def release(self, key: int) -> None:
        self.episodes.remove(key)
        self._answers.pop(key, None)
        if self.retired and not self.episodes:
            self._reader.cancel()
        elif self._loaded.is_set() and not self._reader.done():
            self._send(key, "close", (), 0)

    def _result(self, kind: str, value: Any, seconds: float) -> Any:
        if kind == "timeout":  # A thread cannot be stopped, so its process is retired.
            self.retired = True
            raise EnvironmentFailed(f"no result within {seconds:g} s")
        if kind == "raised":
            raise EnvironmentFailed(value)
        return value

    def _send(self, *request: Any) -> None:
        assert self._process and self._process.stdin
        if not self._process.stdin.is_closing():
            self._process.stdin.write(pickle.dumps(request))

    async def _run(self, reference: str, timeout: float) -> None:
        command = [sys.executable, "-Pu", "-Xutf8", str(_HOST), *reference.rsplit(":", 1), str(timeout)]
        pipe = asyncio.subprocess.PIPE
        try:
            self._load_error = "its process ended while it loaded the file"
            self._process = await asyncio.create_subprocess_exec(
                *command, stdin=pipe, stdout=pipe, start_new_session=True
            )
            _, _, self._load_error = await asyncio.wait_for(self._receive(), _LOAD_SECONDS)
            while not self._load_error:
                self._loaded.set()
                key, kind, value = await self._receive()
                (self._busy.add if kind == "started" else self._busy.discard)(key)
                if kind != "started" and (answer := self._answers.pop(key, None)):
                    answer.set_result((kind, value))
        except asyncio.IncompleteReadError:
            pass
        except OSError as error:
            self._load_error = f"its process did not start: {error!r}"
        finally:
            self.retired = True
            if self._process:
                with contextlib.suppress(OSError):
                    os.killpg(self._process.pid, signal.SIGKILL)
                await self._process.communicate()

    async def _receive(self) -> Any:
        assert self._process and self._process.stdout
        size = int.from_bytes(await self._process.stdout.readexactly(8))
        return pickle.loads(await self._process.stdout.readexactly(size))
