"""The agent loop: it steps the engine, takes each call to its environment, and brings the observation back."""

from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field
from typing import Any, TypeVar

from hybridlink.config.generation import EngineSettings
from hybridlink.episode import Episode
from hybridlink.model.hybrid import HybridModel
from rollout.backends.hf import HfBackend
from rollout.engine.backend import Backend
from rollout.engine.engine import Engine
from rollout.engine.sequence import Mode, Request, Sequence
from rollout.envs.environment import Environment
from rollout.envs.tools import ToolEnvironment
from tools.base import Tool, ToolResult
from tools.environments.base import EnvironmentFailed

T = TypeVar("T")
# Submits requests and asks environments, yields the sequences and futures that it waits for, and returns its result.
# The error of a sequence that fails is raised at that yield.
Coroutine = Generator[Iterable[Sequence | Future[Any]], None, T]
RolloutCoroutine = Coroutine[Episode]


@dataclass
class _Running:
    coroutine: Coroutine[Any]
    sequences: list[Sequence] = field(default_factory=list)
    futures: list[Future[Any]] = field(default_factory=list)

    @property
    def may_go_on(self) -> bool:
        return all(one.mode is Mode.DONE for one in self.sequences) and all(one.done() for one in self.futures)


class AgentLoop(Engine):
    """An engine whose calls are answered: by a request's own environment, or else by `tools`."""

    hf: HfBackend | None

    def __init__(
        self,
        model: HybridModel,
        tools: Iterable[Tool] = (),
        settings: EngineSettings | None = None,
        backend: Backend | None = None,
    ) -> None:
        settings = settings or EngineSettings()
        modes = tuple(mode for mode in (Mode.TEXT, Mode.LATENT) if not (backend and mode in backend.modes))
        super().__init__(model, settings, HfBackend(model, settings, modes) if modes else None, backend)
        self.use_tools(tools)
        self._environments: dict[Sequence, Environment] = {}
        self._calls: dict[Sequence, Future[ToolResult]] = {}
        self._running: dict[Future[Any], _Running] = {}  # by the future of its result

    def use_tools(self, tools: Iterable[Tool]) -> None:
        """For the requests from now on that bring no environment."""
        self.default_environment = ToolEnvironment(tools, self.settings.tool_threads)
        self.tools = self.default_environment.tools

    def submit(
        self,
        request: Request,
        keep: bool = False,
        after: Sequence | None = None,
        environment: Environment | None = None,
    ) -> Sequence:
        """One turn, with all its calls. `keep` and `after` are those of `Engine.add`."""
        environment = environment or self.default_environment
        sequence = self.add(request, environment.tools, keep, after)
        if sequence.mode is not Mode.DONE:
            self._environments[sequence] = environment
        return sequence

    def drop(self, sequence: Sequence) -> None:
        super().drop(sequence)
        self._environments.pop(sequence, None)
        if call := self._calls.pop(sequence, None):
            call.cancel()

    def start(self, coroutine: Coroutine[T]) -> Future[T]:
        """Run an episode of several requests as the loop is stepped. If it fails, only its own future has the error."""
        result: Future[T] = Future()
        self._running[result] = _Running(coroutine)
        self._resume(result)
        return result

    def cancel(self, result: Future[Any]) -> None:
        """Stop what `start` began, if it still runs."""
        if result in self._running:
            self._close(result)
            result.cancel()

    def step(self, patience: float | None = None) -> None:
        """At most one forward pass. Blocks, for `patience` seconds, only if all that runs waits for an environment."""
        if all(sequence in self._calls for sequence in self.active):
            self._wait(patience)
        for sequence in [sequence for sequence, call in self._calls.items() if call.done()]:
            _deliver(self._calls.pop(sequence), sequence)
        self.advance()
        for sequence, environment in list(self._environments.items()):
            if sequence.mode is Mode.DONE:
                del self._environments[sequence]
            elif sequence.mode is Mode.WAITING and sequence not in self._calls:
                self._calls[sequence] = _call(environment, sequence)
        for result in list(self._running):
            self._resume(result)

    def generate(self, requests: Iterable[Request]) -> list[Episode]:
        return [episode for _, episode in sorted(self.run(requests), key=lambda item: item[0])]

    def run(self, requests: Iterable[Request]) -> Iterator[tuple[int, Episode]]:
        """Each request's index and episode, as it finishes. Requests are drawn only as there is room for them."""
        return self.run_rollouts(map(self._single, requests))

    def run_rollouts(self, coroutines: Iterable[Coroutine[T]]) -> Iterator[tuple[int, T]]:
        """The same for coroutines. If one fails, those under way are finished first, and then its error is raised."""
        source, failure = enumerate(coroutines), None
        started: dict[Future[T], int] = {}
        ended: list[Future[T]] = []
        try:
            while True:
                # Twice the batch, so that it stays full while some sequences are with their tools.
                while not failure and len(started) < 2 * self.settings.max_batch and (item := next(source, None)):
                    result = self.start(item[1])
                    started[result] = item[0]
                    result.add_done_callback(ended.append)
                if not started:
                    break
                if not ended:
                    self.step()
                while ended:
                    index = started.pop(result := ended.pop(0))
                    if result.exception():
                        failure = failure or result.exception()
                    else:
                        yield index, result.result()
        finally:
            for result in started:
                self.cancel(result)
        if failure:
            raise failure

    def _single(self, request: Request) -> RolloutCoroutine:
        sequence = self.submit(request)
        yield [sequence]
        return sequence.episode()

    def _wait(self, patience: float | None) -> None:
        if any(running.may_go_on for running in self._running.values()):
            return
        asked = [future for running in self._running.values() for future in running.futures if not future.done()]
        wait([*self._calls.values(), *asked], patience, return_when=FIRST_COMPLETED)

    def _resume(self, result: Future[Any]) -> None:
        running = self._running[result]
        try:
            while running.may_go_on:
                errors = [sequence.error for sequence in running.sequences if sequence.error]
                awaited = list(running.coroutine.throw(errors[0]) if errors else next(running.coroutine))
                running.sequences = [one for one in awaited if isinstance(one, Sequence)]
                running.futures = [one for one in awaited if isinstance(one, Future)]
        except StopIteration as end:
            del self._running[result]
            result.set_result(end.value)
        except Exception as error:
            self._close(result)
            result.set_exception(error)

    def _close(self, result: Future[Any]) -> None:
        running = self._running.pop(result)
        for sequence in running.sequences:
            self.drop(sequence)
        for future in running.futures:
            future.cancel()
        running.coroutine.close()


def _call(environment: Environment, sequence: Sequence) -> Future[ToolResult]:
    assert sequence.call is not None
    try:
        return environment.call(sequence.call)
    except Exception as error:
        failed: Future[ToolResult] = Future()
        failed.set_exception(error)
        return failed


def _deliver(call: Future[ToolResult], sequence: Sequence) -> None:
    """A tool that throws costs its own call, and an environment that breaks its own episode."""
    try:
        result = call.result()
    except EnvironmentFailed as error:
        return sequence.fail(error)
    except Exception as error:
        result = ToolResult(f"{type(error).__name__}: {error}", "failed")
    sequence.observe(result)
