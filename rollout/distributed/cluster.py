"""`Cluster` puts the Ray actors of a run, its learner ranks and rollout workers, behind one object."""

import asyncio
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

from hybridlink.episode import Episode
from hybridlink.model.agent_config import AgentConfig
from hybridlink.training.resharding import resumable
from hybridlink.training.rl.config import ClusterSettings
from hybridlink.training.rl.losses import Sample
from hybridlink.training.rl.prompts import RolloutRequest
from hybridlink.training.run_folder import step_of
from hybridlink.training.sharding import choose_deepspeed, require_deepspeed
from hybridlink.utils.console import log
from rollout.distributed.handles import Actor, ActorDied, Pending, gather, put
from rollout.distributed.learner_rank import LearnerRank
from rollout.distributed.placement import PlacementPlan, Reservation, plan_placement
from rollout.distributed.session import ray_session
from rollout.distributed.weight_sync import WeightSync
from rollout.distributed.worker import RolloutWorker
from rollout.distributed.worker_pool import WorkerPool

R = TypeVar("R")
P = ParamSpec("P")


@contextmanager
def connect(
    settings: ClusterSettings, folder: Path, agent_config: AgentConfig, resume: Path | None
) -> Iterator["Cluster"]:
    lost = "a learner or a node was lost; the same command resumes from the last checkpoint"
    with ray_session(settings.ray_address, lost) as gpus:
        plan = plan_placement(settings.worker.rollout, settings.learners, gpus)
        with Reservation(plan.bundles, on_gpus=gpus > 0) as reservation:
            yield Cluster(settings, folder, agent_config, resume, plan, reservation)


class Cluster:
    def __init__(
        self,
        settings: ClusterSettings,
        folder: Path,
        agent_config: AgentConfig,
        resume: Path | None,
        plan: PlacementPlan,
        reservation: Reservation,
    ) -> None:
        self._settings, self._folder, self._agent_config = settings, folder, agent_config
        self._rollout = rollout = settings.worker.rollout
        self._plan, self._reservation = plan, reservation
        self._learner_lock = threading.RLock()  # All ranks must get their calls in the same order.
        self._version = step_of(resume) if resume else 0  # The learner's weights have taken this many steps.
        self._replaced_workers = 0

        self._learner_bundles = [reservation.bundles[bundle] for bundle, _ in plan.learners]
        on_gpus = bool(self._learner_bundles[0].place.gpus)
        sharding = choose_deepspeed(settings.learner.deepspeed, len(plan.learners), resume)
        if sharding:
            require_deepspeed()
        with resumable(resume, sharding, len(plan.learners)) as (state, sharding):
            self._learners, starts = self._start_learners(sharding, state)
            self._workers = [self._spawn_worker(index) for index in range(len(plan.workers))]
            if on_gpus and rollout.colocate:  # Workers size their caches by the memory that is left.
                gather(starts)
                self._make_room()
            gather(starts + [self._start_worker(worker, index) for index, worker in enumerate(self._workers)])

        direct = rollout.weight_transport == "direct" or (on_gpus and rollout.weight_transport == "auto")
        self._sync = WeightSync(self._learners, self._workers, plan, direct, self._meeting_point)
        self._pool = WorkerPool(self._workers, self._replace_worker)
        log.info(
            "%d learner(s) and %d %s rollout worker(s) on %d node(s); weights go by %s",
            *(len(self._learners), len(self._workers), rollout.backend),
            len({bundle.place.node for bundle in reservation.bundles}),
            " and ".join(sorted({route.kind.name for route in self._sync.routes})),
        )
        if resume:
            self.sync_weights()

    def roll_out(self, requests: Sequence[RolloutRequest], temperature: float) -> list[list[asyncio.Future[Episode]]]:
        """Start the requests from the running event loop, and return each one's episodes to come."""
        self._make_room()
        return self._pool.roll_out(requests, temperature)

    def update(self, groups: Sequence[Sequence[Sample]], step: int) -> dict[str, float]:
        """Workers on the learners' GPUs sleep from now until the next `sync_weights`."""
        if self._rollout.colocate:
            for call in [worker.call(RolloutWorker.sleep) for worker in self._workers]:
                with suppress(ActorDied):  # A dead worker is replaced when it is next given prompts.
                    call.get()
        with self._learner_lock:
            metrics = self._on_learners(LearnerRank.update, put(groups).as_argument(), step)
            self._version = step
        self._make_room()
        return metrics

    def heldout_loss(self, episodes: Sequence[Episode]) -> float:
        return self._on_learners(LearnerRank.heldout_loss, put(episodes).as_argument())

    def sync_weights(self) -> None:
        """Workers take the learner's weights between two forward passes, and go on with what they were doing."""
        with self._learner_lock:
            self._sync.to_all(self._version)

    def read_thoughts(self, episodes: list[Episode]) -> list[Episode]:
        """Have a worker decode the episodes' thoughts. They stay unread if that worker is dead."""
        with self._learner_lock, suppress(ActorDied):
            return self._workers[0].call(RolloutWorker.read_thoughts, episodes).get()
        return episodes

    def health(self) -> dict[str, int]:
        return {"replaced_workers": self._replaced_workers, "fallback_routes": self._sync.fallback_routes}

    def save(self, folder: Path, with_state: bool = False) -> None:
        """Have the learner fill `folder`, which exists, from wherever its ranks are."""
        nodes = {bundle.place.node: bundle for bundle in self._learner_bundles}
        away = {node: bundle.place.scratch / "save" for node, bundle in nodes.items() if not bundle.shares(folder)}
        with self._learner_lock:
            gather(
                learner.call(LearnerRank.save, away.get(bundle.place.node, folder.absolute()), with_state)
                for learner, bundle in zip(self._learners, self._learner_bundles, strict=True)
            )
        for node, written in away.items():
            nodes[node].fetch(written, folder)

    def _on_learners(
        self, method: Callable[Concatenate[LearnerRank, P], R], /, *arguments: P.args, **keywords: P.kwargs
    ) -> R:
        """Call a method on every rank, and return rank 0's result."""
        with self._learner_lock:
            return gather(learner.call(method, *arguments, **keywords) for learner in self._learners)[0]

    def _make_room(self) -> None:
        """Empty the learners' CUDA caches, whose memory the workers on the same GPUs need."""
        if self._rollout.colocate:
            self._on_learners(LearnerRank.free_memory)

    def _meeting_point(self) -> tuple[str, int]:
        first = self._learner_bundles[0]
        return first.place.address, first.free_port()

    def _start_learners(
        self, sharding: dict[str, Any] | None, resume: Path | None
    ) -> tuple[list[Actor[LearnerRank]], list[Pending[None]]]:
        reservation, ranks = self._reservation, len(self._learner_bundles)
        address, port = self._meeting_point()
        group = {"MASTER_ADDR": address, "MASTER_PORT": str(port), "WORLD_SIZE": str(ranks)}
        group["LOCAL_RANK"] = "0"  # Each rank sees only its own GPU.
        learners = []
        for rank, (bundle, (_, device)) in enumerate(zip(self._learner_bundles, self._plan.learners, strict=True)):
            gpu = bundle.place.gpus[device : device + 1]
            learners.append(reservation.spawn(LearnerRank, bundle, gpu, RANK=str(rank), **group))
        # Every node gets its files before any rank starts, since a rank waits only so long for the others.
        folders = [reservation.copy(self._folder, "model", bundle) for bundle in self._learner_bundles]
        states = [resume and reservation.copy(resume, "resume", bundle) for bundle in self._learner_bundles]
        starts = [
            learner.start(LearnerRank, self._settings.learner, folder, self._agent_config, sharding, state)
            for learner, folder, state in zip(learners, folders, states, strict=True)
        ]
        return learners, starts

    def _spawn_worker(self, index: int) -> Actor[RolloutWorker]:
        bundle = self._reservation.revive(self._plan.workers[index])
        return self._reservation.spawn(RolloutWorker, bundle, bundle.place.gpus)

    def _start_worker(self, worker: Actor[RolloutWorker], index: int) -> Pending[None]:
        folder = self._reservation.copy(self._folder, "model", self._reservation.bundles[self._plan.workers[index]])
        return worker.start(RolloutWorker, self._settings.worker, folder, self._agent_config)

    def _replace_worker(self, index: int) -> None:
        worker = self._spawn_worker(index)
        self._start_worker(worker, index).get()
        with self._learner_lock:
            self._workers[index] = worker
            self._sync.to_newcomer(index, self._version)
            self._replaced_workers += 1
