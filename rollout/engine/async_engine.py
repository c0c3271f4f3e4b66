"""Many coroutines await one continuously batched `Engine` through this class."""

import asyncio
import functools
from collections.abc import Callable, Collection, Coroutine, Generator, Iterable, Mapping
from dataclasses import replace
from typing import Any, Protocol, TypeVar, cast
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from hybridlink.episode import Text, Thought
from hybridlink.model.weights import LINK_PREFIX, checkpoint_layout, plain_parameters
from rollout.engine.engine import Engine
from rollout.engine.sequence import Mode, Request, Sequence
from rollout.event_loop import EventLoop, run_bounded

T = TypeVar("T")
OnStep = Callable[[Sequence], None]
_STOPPED = (Mode.WAITING, Mode.DONE)


class _Vllm(Protocol):
    """A vLLM back end holds a copy of the backbone's weights, which these methods replace."""

    def sleep(self) -> None: ...

    def start_sync(self, wake: bool) -> None: ...

    def load(self, weights: dict[str, Tensor]) -> None: ...

    def finish_sync(self) -> None: ...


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
        self._versions: WeakKeyDictionary[Sequence, list[int]] = WeakKeyDictionary()  # Each segment has an entry.
        self._paused = self._scheduled = False
        self._vllm = cast(_Vllm | None, core.backend)
        self._dropped_shapes: dict[str, torch.Size] | None = None  # These are kept while the engine sleeps.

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
        return self.core.add(request, tools, keep, after)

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
            if sequence not in self.core.kept and sequence in self.core.active:  # A tool's result ended it.
                self.drop(sequence)

    def drop(self, sequence: Sequence) -> None:
        """Free a sequence's KV cache. Whoever is still generating it is cancelled."""
        if waiter := self._waiting.get(sequence):
            waiter[0].cancel()
        self.core.drop(sequence)

    def sleep(self) -> None:
        """Leave the GPU to a learner. The weights are dropped, not moved, so the next sync must bring them all."""
        self._paused = True
        self.core.sleep()
        self._dropped_shapes = {name: parameter.shape for name, parameter in self._parameters.items()}
        for parameter in self._parameters.values():
            parameter.data = parameter.new_empty(0)
        if self._vllm:
            self._vllm.sleep()
        torch.cuda.empty_cache()

    def pause(self) -> None:
        """Stop decoding, and get ready for `load_weights`. Tool calls go on, and new turns queue up."""
        self._paused = True
        self.core.reset_cache()
        for name, shape in (self._dropped_shapes or {}).items():
            self._parameters[name].data = self._parameters[name].new_empty(shape)
        if self._vllm:
            self._vllm.start_sync(wake=self._dropped_shapes is not None)
        self._dropped_shapes = None

    @torch.no_grad()
    def load_weights(self, weights: Mapping[str, Tensor]) -> None:
        """Copy some of the weights into a paused engine. The names are those of `merged_weights`."""
        parameters = self._parameters or plain_parameters(self.model)
        for name, value in weights.items():
            if self._parameters or name.startswith(LINK_PREFIX):
                parameters[name].copy_(value)
        if self._vllm:
            backbone = {name: value for name, value in weights.items() if not name.startswith(LINK_PREFIX)}
            self._vllm.load(self._to_checkpoint_layout(backbone))

    def resume(self, policy_version: int) -> None:
        """Go on decoding under the new weights. Unfinished sequences have their KV cache computed again."""
        if self._vllm:
            self._vllm.finish_sync()
        self.core.reset_cache()
        for sequence in self.core.active:
            self._note_version(sequence)
        self.policy_version, self._paused = policy_version, False
        self._schedule()

    @functools.cached_property
    def _parameters(self) -> Mapping[str, Tensor]:
        """Without the hf back end, the backbone lives in vLLM alone, and the link's weights stay where they are."""
        return plain_parameters(self.model) if self.core.hf else {}

    @functools.cached_property
    def _to_checkpoint_layout(self) -> Callable[[dict[str, Tensor]], dict[str, Tensor]]:
        return checkpoint_layout(self.model.config)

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
