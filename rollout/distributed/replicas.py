"""Replicas are copies of one model on Ray, each with devices of its own and no learner."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from hybridlink.errors import InputError
from rollout.distributed.handles import Actor
from rollout.distributed.placement import Reservation
from rollout.distributed.session import ray_session

T = TypeVar("T")


@contextmanager
def replicas(
    kind: type[T], folder: Path, count: int, devices: int, *, on_cpu: bool, address: str | None, lost: str
) -> Iterator[list[tuple[Actor[T], Path]]]:
    """Give actors that are yet to be started, each with the path at which it can read `folder`."""
    with ray_session(address, lost) as gpus:
        if not on_cpu and 0 < gpus < count * devices:
            raise InputError(f"--workers {count} needs {count * devices} GPUs; Ray has {gpus}")
        with Reservation([devices] * count, on_gpus=gpus > 0 and not on_cpu) as reservation:
            actors = [reservation.spawn(kind, bundle, bundle.place.gpus) for bundle in reservation.bundles]
            folders = [reservation.copy(folder, "model", bundle) for bundle in reservation.bundles]
            yield list(zip(actors, folders, strict=True))
