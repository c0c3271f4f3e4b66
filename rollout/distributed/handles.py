"""Typed handles to Ray actors. A call names the method itself, so mypy checks its arguments and its result."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

import ray
from ray.exceptions import RayActorError, RayTaskError

from rollout.distributed import actors

# By value: importing `rollout` in a new Ray process would meet the user's folder first on the path.
ray.cloudpickle.register_pickle_by_value(actors)

T = TypeVar("T")
R = TypeVar("R")
P = ParamSpec("P")


class ActorDied(Exception):
    """The process, or its node, is gone."""


@dataclass(frozen=True)
class Pending(Generic[R]):
    """A value in Ray's object store, or on its way there."""

    reference: Any

    def get(self, timeout: float | None = None) -> R:
        try:
            return ray.get(self.reference, timeout=timeout)
        except RayActorError as error:
            if isinstance(error, RayTaskError):  # this actor lives, but the one that owed it an argument does not
                raise
            raise ActorDied(str(error)) from error

    def as_argument(self) -> R:
        """For another call, which gets the value without its passing through this process."""
        return self.reference


class Actor(Generic[T]):
    """A process that holds a `T`. It serves calls one at a time, in the order in which they were made."""

    def __init__(self, kind: type[T], environment: dict[str, str], **options: Any) -> None:
        self._process = ray.remote(actors.Process).options(num_cpus=0, **options).remote()
        self._process.prepare.remote(environment, kind.__module__)  # imports begin now, in all processes at once

    def start(self, kind: Callable[P, T], /, *arguments: P.args, **keywords: P.kwargs) -> Pending[None]:
        return Pending(self._process.start.remote(kind, *arguments, **keywords))

    def call(self, method: Callable[Concatenate[T, P], R], /, *arguments: P.args, **keywords: P.kwargs) -> Pending[R]:
        return Pending(self._process.call.remote(method, *arguments, **keywords))

    def kill(self) -> None:
        ray.kill(self._process)


def put(value: R) -> Pending[R]:
    """Serialise once what several actors are to get."""
    return Pending(ray.put(value))


def gather(calls: Iterable[Pending[R]]) -> list[R]:
    """Fails with the first failure: the other ranks may be waiting for that one for ever."""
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
    """The first of the calls to finish."""
    (done,), _ = ray.wait([call.reference for call in calls])
    return Pending(done)
