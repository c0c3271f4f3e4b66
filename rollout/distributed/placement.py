"""Reserving devices on a Ray cluster, and moving folders to and from nodes that share no disk with the driver."""

import logging
import os
import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import ray
from ray.exceptions import GetTimeoutError, RayActorError, RayTaskError
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from hybridlink.errors import InputError, RunStopped
from hybridlink.training.rl.config import RLConfig
from rollout.distributed import actors
from rollout.distributed.orphans import ended_with_this_process
from tools.base import ToolUnavailable

# By value: importing `rollout` in a new Ray process would meet the user's folder first on the path.
ray.cloudpickle.register_pickle_by_value(actors)

_CHUNK = 64 << 20
_WAIT_SECONDS = 300  # for an autoscaler to bring up nodes, or another job to leave


@contextmanager
def ray_session(address: str | None, lost: str) -> Iterator[None]:
    """Join the cluster that is named, or start a Ray for this job alone. `lost` is the message if an actor dies."""
    with ExitStack() as stack:
        if not ray.is_initialized():
            address = address or os.environ.get("RAY_ADDRESS")
            others = {*psutil.Process().children(recursive=True)}
            try:
                ray.init(
                    address or "local", logging_level=logging.ERROR, **({} if address else {"include_dashboard": False})
                )
            except (ConnectionError, ValueError) as error:
                raise InputError(f"ray_address {address}: cannot join that cluster ({error})") from None
            # After a `kill -9`, Ray's agents would spend a minute on reporting to a head that is gone.
            started = {*psutil.Process().children(recursive=True)} - others
            stack.enter_context(ended_with_this_process([process.pid for process in started]))
            stack.callback(ray.shutdown)
        try:
            yield
        except RayTaskError as error:
            if isinstance(error.cause, InputError | RunStopped | OSError | ToolUnavailable):
                raise error.cause from None
            raise
        except (RayActorError, GetTimeoutError):
            raise RunStopped(lost) from None


@dataclass(frozen=True)
class PlacementPlan:
    """Which bundle of devices each learner rank and each worker gets."""

    bundles: list[int]  # the number of devices in each
    learners: list[tuple[int, int]]  # bundle, device within it
    workers: list[int]


def plan_placement(config: RLConfig, gpus: int) -> PlacementPlan:
    """Without GPUs a "device" is a share of a CPU, and one learner and one worker are the default."""
    rollout, width = config.rollout, config.rollout.gpus_per_worker
    if rollout.colocate:
        learners = config.learners or max(gpus // width * width, 1)
        workers = rollout.workers or max(learners // width, 1)
        bundles = [width] * max(workers, -(-learners // width))
        shape = PlacementPlan(bundles, [divmod(rank, width) for rank in range(learners)], list(range(workers)))
    else:
        learners = config.learners or max(gpus - (rollout.workers * width if rollout.workers else gpus // 2), 1)
        workers = rollout.workers or max((gpus - learners) // width, 1)
        places = [(rank, 0) for rank in range(learners)]
        shape = PlacementPlan([1] * learners + [width] * workers, places, list(range(learners, learners + workers)))
    if gpus and sum(shape.bundles) > gpus:
        raise InputError(f"{learners} learners and {workers} workers need {sum(shape.bundles)} GPUs; Ray has {gpus}")
    return shape


@dataclass(frozen=True)
class Bundle:
    """A reserved bundle."""

    host: Any
    strategy: Any
    node: str
    address: str
    gpus: list[str]
    cores: int
    scratch: Path

    def receive(self, folder: Path, name: str) -> Path:
        """Where this node can read the driver's `folder`: in place, or in a copy."""
        folder = folder.absolute()
        files = actors.listing(folder)
        if ray.get(self.host.listing.remote(folder)) == files:
            return folder
        for file, (size, _) in files.items():
            for offset in range(0, max(size, 1), _CHUNK):
                data = actors.read_chunk(folder / file, offset, _CHUNK)
                ray.get(self.host.write.remote(self.scratch / name / file, offset, data))
        return self.scratch / name

    def shares(self, folder: Path) -> bool:
        """Whether what this node writes to `folder` lands in the driver's."""
        marker = folder.absolute() / f".{secrets.token_hex(8)}"
        marker.touch()
        try:
            return ray.get(self.host.exists.remote(marker))
        finally:
            marker.unlink()

    def fetch(self, source: Path, target: Path) -> None:
        """Move the files of this node's `source` into the driver's `target`."""
        for file, (size, _) in ray.get(self.host.listing.remote(source)).items():
            for offset in range(0, max(size, 1), _CHUNK):
                actors.write_chunk(target / file, offset, ray.get(self.host.read.remote(source / file, offset, _CHUNK)))
        ray.get(self.host.remove.remote(source))


class Reservation:
    def __init__(self, shape: PlacementPlan, on_gpus: bool) -> None:
        bundles = [{"CPU": 1, "GPU": size} if on_gpus else {"CPU": 0.125} for size in shape.bundles]
        self._group = placement_group(bundles, strategy="PACK" if on_gpus else "SPREAD")
        if not self._group.wait(_WAIT_SECONDS):
            remove_placement_group(self._group)
            raise InputError(f"Ray could not reserve {bundles}; free now: {ray.available_resources()}")
        self._strategies = [PlacementGroupSchedulingStrategy(self._group, index) for index in range(len(bundles))]
        self._gpus = [bundle.get("GPU", 0) for bundle in bundles]
        hosts = [self._host(index) for index in range(len(bundles))]
        self.sites = [self._site(index, host) for index, host in enumerate(hosts)]

    def spawn(self, site: Bundle, gpus: list[str], target: str, environment: dict[str, str]) -> Any:
        """A process at `site` that will hold a `module:Class`."""
        neighbours = sum(other.node == site.node for other in self.sites)
        threads = os.environ.get("OMP_NUM_THREADS", str(max(1, site.cores // neighbours)))
        environment = environment | {"CUDA_VISIBLE_DEVICES": ",".join(gpus), "OMP_NUM_THREADS": threads}
        process = ray.remote(actors.Process).options(num_cpus=0, scheduling_strategy=site.strategy).remote()
        process.prepare.remote(environment, target)  # imports begin now, in all processes at once
        return process

    def revive(self, index: int) -> Bundle:
        """The site, with a new host if the old one went down with its node."""
        try:
            ray.get(self.sites[index].host.free_port.remote())
        except RayActorError:
            self.sites[index] = self._site(index, self._host(index))
        return self.sites[index]

    def release(self) -> None:
        removals = [site.host.remove.remote(site.scratch) for site in self.sites]
        ray.wait(removals, num_returns=len(removals), timeout=30)
        remove_placement_group(self._group)  # which ends every process in it

    def _host(self, index: int) -> Any:
        options = {"num_cpus": 0, "num_gpus": self._gpus[index], "scheduling_strategy": self._strategies[index]}
        return ray.remote(actors.NodeAgent).options(**options).remote()

    def _site(self, index: int, host: Any) -> Bundle:
        return Bundle(host, self._strategies[index], *ray.get(host.describe.remote(), timeout=_WAIT_SECONDS))
