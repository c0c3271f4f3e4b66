"""The engine behind `await`: many coroutines share one continuously batched `Engine`."""

import asyncio
import functools
from collections.abc import Callable, Collection, Coroutine, Generator, Iterable
from dataclasses import replace
from typing import Any, TypeVar
from weakref import WeakKeyDictionary, WeakSet

import torch

from hybridlink.episode import Text, Thought
from rollout.engine.engine import Engine
from rollout.engine.sequence import Mode, Request, Sequence
from rollout.event_loop import EventLoop, run_bounded

T = TypeVar("T")
OnStep = Callable[[Sequence], None]
_STOPPED = (Mode.WAITING, Mode.DONE)


class AsyncEngine(EventLoop):
    """Forward passes and episodes take turns on one event loop, so nothing here needs a lock.

    No token crosses a thread, and coroutines that start together enter the same batch in order. `run`, `as_completed`,
    `gather` and `stream` are for synchronous code, and `call` is for another event loop. The other methods are for
    the coroutines that those run, which must not block.
    """

    def __init__(self, core: Engine) -> None:
        super().__init__("engine", functools.partial(_use_device, core.model.device))
        self.core, self.model, self.settings = core, core.model, core.settings
        self.policy_version = 0  # In RL, this counts the steps that the weights have been trained for.
        self._waiting: dict[Sequence, tuple[asyncio.Future[None], OnStep | None]] = {}
        self._kept: WeakSet[Sequence] = WeakSet()
        self._versions: WeakKeyDictionary[Sequence, list[int]] = WeakKeyDictionary()  # Each segment has an entry.
        self._paused = self._scheduled = False

    @property
    def max_episodes(self) -> int:
        """Twice the batch size runs at once, so that the batch stays full while some episodes wait for tools."""
        return 2 * self.settings.max_batch

    def as_completed(self, coroutines: Iterable[Coroutine[Any, Any, T]]) -> Generator[tuple[int, T], None, None]:
        """Yield each coroutine's index and result as it finishes. The next is drawn only when there is room for it."""
        return self.stream(lambda emit: run_bounded(coroutines, self.max_episodes, emit))

    def gather(self, coroutines: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
        """Run the coroutines as `as_completed` does, and return their results in order."""
        results: list[tuple[int, T]] = []
        self.run(run_bounded(coroutines, self.max_episodes, results.append))
        return [result for _, result in sorted(results, key=lambda item: item[0])]

    def add(
        self, request: Request, tools: Collection[str] = (), keep: bool = False, after: Sequence | None = None
    ) -> Sequence:
        """Admit a turn that stops at calls of `tools`. With `keep`, its KV cache stays for a turn `after` it."""
        sequence = self.core.add(request, tools, keep, after)
        if keep:
            self._kept.add(sequence)
        return sequence

    async def generate(self, sequence: Sequence, on_step: OnStep | None = None) -> None:
        """Decode until the sequence waits for a tool or ends. It is dropped if it fails or the caller is cancelled.

        `on_step` streams: it gets the sequence now and after every forward pass.
        """
        try:
            if on_step:
                on_step(sequence)
            if sequence.mode not in _STOPPED:
                stopped = asyncio.get_running_loop().create_future()
                self._waiting[sequence] = stopped, on_step
                self._schedule()
                await stopped
            if sequence.error:
                raise sequence.error
        except BaseException:
            self.drop(sequence)
            raise
        finally:
            self._waiting.pop(sequence, None)
        if sequence.mode is Mode.DONE:
            self._stamp_versions(sequence)
            if sequence not in self._kept and sequence in self.core.active:  # A tool's result ended it.
                self.drop(sequence)

    def drop(self, sequence: Sequence) -> None:
        """Free a sequence's KV cache. Whoever is still generating it is cancelled."""
        if waiter := self._waiting.get(sequence):
            waiter[0].cancel()
        self.core.drop(sequence)

    def pause(self) -> None:
        """Run no forward pass until `resume`. Tool calls go on, and new turns queue up."""
        self._paused = True

    def resume(self, policy_version: int | None = None) -> None:
        """Go on decoding. With a `policy_version`, the weights have changed, and the KV cache is computed again."""
        if policy_version is not None:
            for sequence in self.core.active:
                self._note_version(sequence)
            self.core.reset_cache()
            self.policy_version = policy_version
        self._paused = False
        self._schedule()

    def _schedule(self) -> None:
        if self._waiting and not (self._paused or self._scheduled):
            self._scheduled = True
            asyncio.get_running_loop().call_soon(self._step)

    def _step(self) -> None:
        """Run one forward pass. The coroutines that it wakes run before the next pass, so their turns join that one."""
        self._scheduled = False
        self._waiting = {sequence: waiter for sequence, waiter in self._waiting.items() if not waiter[0].done()}
        if self._paused or not self._waiting:
            return
        try:
            self.core.advance()
        except BaseException as error:  # The batch is lost, but the engine can take the next one.
            interrupted = not isinstance(error, Exception)
            for stopped, _ in self._waiting.values():
                stopped.cancel() if interrupted else stopped.set_exception(error)
            self.core.reset_cache()
            if interrupted:
                raise
            return
        for sequence, (stopped, on_step) in self._waiting.items():
            if on_step and not sequence.error:
                try:
                    on_step(sequence)
                except Exception as error:
                    sequence.fail(error)
            if sequence.mode in _STOPPED and not stopped.done():
                stopped.set_result(None)
        self._schedule()

    def _note_version(self, sequence: Sequence) -> list[int]:
        """Give the current policy version to each segment that has begun and has none yet."""
        versions = self._versions.setdefault(sequence, [])
        begun = len(sequence.segments) + bool(sequence.open_ids) + (sequence.mode is Mode.LATENT)
        versions += [self.policy_version] * (begun - len(versions))
        return versions

    def _stamp_versions(self, sequence: Sequence) -> None:
        if not self.policy_version:
            return
        versions = self._note_version(sequence)
        for index in range(len(sequence.request.history), len(sequence.segments)):
            if isinstance(segment := sequence.segments[index], Text | Thought):
                sequence.segments[index] = replace(segment, policy_version=versions[index])


def _use_device(device: torch.device) -> None:
    """CUDA's current device belongs to a thread, and Triton launches its kernels there."""
    if device.type == "cuda" and device.index is not None:
        torch.cuda.set_device(device)
