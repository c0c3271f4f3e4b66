"""A call through these handles to Ray actors names the method itself, so mypy checks its arguments and result."""

import inspect
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

import ray
from ray.exceptions import ObjectLostError, RayActorError, RayTaskError

from rollout.distributed import actors

# It is pickled by value, because importing `rollout` in a new Ray process would meet the user's folder first.
ray.cloudpickle.register_pickle_by_value(actors)

T = TypeVar("T")
R = TypeVar("R")
P = ParamSpec("P")


class ActorDied(Exception):
    """The process, or its node, is gone."""


@contextmanager
def _noticing_death() -> Iterator[None]:
    try:
        yield
    except (RayActorError, ObjectLostError) as error:
        if isinstance(error, RayTaskError):  # This actor lives, but the one that owed it an argument does not.
            raise
        raise ActorDied(str(error)) from error


@dataclass(frozen=True)
class Pending(Generic[R]):
    """This refers to a value that is in Ray's object store, or on its way there."""

    reference: Any

    def get(self, timeout: float | None = None) -> R:
        with _noticing_death():
            return ray.get(self.reference, timeout=timeout)

    def as_argument(self) -> R:
        """Pass the value to another call, without fetching it into this process."""
        return self.reference


class Actor(Generic[T]):
    """An actor is a process that holds a `T`. It is a Ray async actor if `T` has a method that streams."""

    def __init__(self, kind: type[T], environment: dict[str, str], **options: Any) -> None:
        process = actors.AsyncProcess if inspect.getmembers(kind, inspect.isasyncgenfunction) else actors.Process
        priority = {"env_vars": {"RAY_worker_niceness": "0"}}  # At Ray's default of 15, any other job starves a run.
        remote = ray.remote(process).options(num_cpus=0, runtime_env=priority, **options)
        self._process = remote.remote(environment, kind.__module__)  # Imports begin now, in all processes at once.

    def start(self, kind: Callable[P, T], /, *arguments: P.args, **keywords: P.kwargs) -> Pending[None]:
        return Pending(self._process.start.remote(kind, *arguments, **keywords))

    def call(self, method: Callable[Concatenate[T, P], R], /, *arguments: P.args, **keywords: P.kwargs) -> Pending[R]:
        return Pending(self._process.call.remote(method, *arguments, **keywords))

    async def stream(self, method: Callable[..., AsyncIterator[R]], /, *arguments: Any) -> AsyncIterator[R]:
        """Yield what an async generator method yields."""
        with _noticing_death():
            async for reference in self._process.stream.remote(method, *arguments):
                yield await reference

    def kill(self) -> None:
        ray.kill(self._process)


def put(value: R) -> Pending[R]:
    """Serialise once what several actors are to get."""
    return Pending(ray.put(value))


def gather(calls: Iterable[Pending[R]]) -> list[R]:
    """Return all results, or raise the first failure at once: the other ranks may wait for that rank for ever."""
    calls = list(calls)
    waiting = [call.reference for call in calls]
    while waiting:
        (done,), waiting = ray.wait(waiting)
        Pending(done).get()
    return [call.get() for call in calls]


def settle(calls: Iterable[Pending[R]], seconds: float) -> None:
    """Wait for the calls, whatever becomes of them."""
    references = [call.reference for call in calls]
    ray.wait(references, num_returns=len(references), timeout=seconds)


def first_done(calls: Iterable[Pending[R]]) -> Pending[R]:
    """Return the call that finishes first."""
    (done,), _ = ray.wait([call.reference for call in calls])
    return Pending(done)
