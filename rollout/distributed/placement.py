"""This module gives each process its devices, and reserves them on a Ray cluster."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, TypeVar

import ray
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from hybridlink.errors import InputError
from hybridlink.training.rl.rollout_config import RolloutConfig
from rollout.distributed.handles import Actor, ActorDied, settle
from rollout.distributed.node_agent import Bundle, NodeAgent

T = TypeVar("T")

_WAIT_SECONDS = 300  # An autoscaler may bring up nodes in this time, or another job may leave.


@dataclass(frozen=True)
class PlacementPlan:
    """The plan gives each learner rank and each worker a bundle of devices."""

    bundles: list[int]  # Each bundle has this many devices.
    learners: list[tuple[int, int]]  # Each rank has a bundle, and a device within it.
    workers: list[int]


def plan_placement(rollout: RolloutConfig, learners: int | None, gpus: int) -> PlacementPlan:
    """Without GPUs a "device" is a share of a CPU, and one learner and one worker are the default."""
    width = rollout.gpus_per_worker
    if rollout.colocate:
        learners = learners or max(gpus // width * width, 1)
        workers = rollout.workers or max(learners // width, 1)
        bundles = [width] * max(workers, -(-learners // width))
        plan = PlacementPlan(bundles, [divmod(rank, width) for rank in range(learners)], list(range(workers)))
    else:
        learners = learners or max(gpus - (rollout.workers * width if rollout.workers else gpus // 2), 1)
        workers = rollout.workers or max((gpus - learners) // width, 1)
        places = [(rank, 0) for rank in range(learners)]
        plan = PlacementPlan([1] * learners + [width] * workers, places, list(range(learners, learners + workers)))
    if gpus and sum(plan.bundles) > gpus:
        raise InputError(f"{learners} learners and {workers} workers need {sum(plan.bundles)} GPUs; there are {gpus}")
    return plan


class Reservation:
    """A reservation holds bundles of `sizes` devices, and the processes in them, until the `with` block ends."""

    def __init__(self, sizes: list[int], on_gpus: bool) -> None:
        resources = [{"CPU": 1, "GPU": size} if on_gpus else {"CPU": 0.125} for size in sizes]
        self._group = placement_group(resources, strategy="PACK" if on_gpus else "SPREAD")
        if not self._group.wait(_WAIT_SECONDS):
            remove_placement_group(self._group)
            raise InputError(f"Ray could not reserve {resources}; free now: {ray.available_resources()}")
        self._gpus = [size * on_gpus for size in sizes]
        self._actors: list[Actor[Any]] = []
        self._copies: dict[tuple[str, str], Path] = {}
        agents = [self._start_agent(index) for index in range(len(sizes))]
        self.bundles = [self._describe(index, agent) for index, agent in enumerate(agents)]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        settle((bundle.agent.call(NodeAgent.remove, bundle.place.scratch) for bundle in self.bundles), 30)
        for actor in self._actors:
            actor.kill()
        remove_placement_group(self._group)

    def spawn(self, kind: type[T], bundle: Bundle, gpus: list[str], **environment: str) -> Actor[T]:
        """Start a process in `bundle` that sees only `gpus`."""
        neighbours = sum(other.place.node == bundle.place.node for other in self.bundles)
        threads = os.environ.get("OMP_NUM_THREADS", str(max(1, bundle.place.cores // neighbours)))
        environment |= {"CUDA_VISIBLE_DEVICES": ",".join(gpus), "OMP_NUM_THREADS": threads}
        return self._actor(kind, bundle.index, environment)

    def copy(self, folder: Path, name: str, bundle: Bundle) -> Path:
        """Return where `bundle` can read the driver's `folder`, which is sent to a node once, if at all."""
        if (bundle.place.node, name) not in self._copies:
            self._copies[bundle.place.node, name] = bundle.receive(folder, name)
        return self._copies[bundle.place.node, name]

    def revive(self, index: int) -> Bundle:
        """Return the bundle, with a new agent if the old one went down with its node."""
        try:
            self.bundles[index].free_port()
        except ActorDied:
            self.bundles[index] = self._describe(index, self._start_agent(index))
        return self.bundles[index]

    def _actor(self, kind: type[T], index: int, environment: dict[str, str], gpus: int = 0) -> Actor[T]:
        strategy = PlacementGroupSchedulingStrategy(self._group, index)
        actor = Actor(kind, environment, num_gpus=gpus, scheduling_strategy=strategy)
        self._actors.append(actor)
        return actor

    def _start_agent(self, index: int) -> Actor[NodeAgent]:
        agent = self._actor(NodeAgent, index, {}, self._gpus[index])
        agent.start(NodeAgent)
        return agent

    def _describe(self, index: int, agent: Actor[NodeAgent]) -> Bundle:
        return Bundle(index, agent, agent.call(NodeAgent.describe).get(_WAIT_SECONDS))
