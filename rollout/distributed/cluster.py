"""The learner ranks and the rollout workers of a run, as Ray actors behind one object."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayActorError, RayTaskError

from hybridlink.episode import Episode
from hybridlink.errors import RunStopped
from hybridlink.model.hybrid import AgentConfig
from hybridlink.training.batching import balance
from hybridlink.training.rl.config import RLConfig
from hybridlink.training.rl.prompts import RolloutRequest
from hybridlink.training.sharding import check_shards, read_deepspeed_config
from hybridlink.utils.console import log
from rollout.distributed.placement import Bundle, Reservation, plan_placement, ray_session

_REPLACEMENTS = 3  # of one worker in a row, before the run gives up


@contextmanager
def connect(config: RLConfig, folder: Path, agent_config: AgentConfig, resume: Path | None) -> Iterator["Cluster"]:
    lost = "a learner or a node was lost; the same command resumes from the last checkpoint"
    with ray_session(config.ray_address, lost), ExitStack() as stack:
        yield Cluster(config, folder, agent_config, resume, stack)


class Cluster:
    def __init__(
        self, config: RLConfig, folder: Path, agent_config: AgentConfig, resume: Path | None, stack: ExitStack
    ) -> None:
        self._config, self._folder, self._agent_config = config, folder, agent_config
        gpus = int(ray.cluster_resources().get("GPU", 0))
        self._shape = shape = plan_placement(config, gpus)
        sharding = read_deepspeed_config(config.deepspeed) if config.deepspeed or len(shape.learners) > 1 else None
        if resume:
            check_shards(resume, len(shape.learners) if sharding else 0)
        self._reservation = Reservation(shape, on_gpus=gpus > 0)
        stack.callback(self._reservation.release)
        self._copies: dict[tuple[str, str], Path] = {}
        self._learner_lock = threading.RLock()  # all ranks must get their calls in the same order
        self.replaced_workers = 0

        sites = self._reservation.sites
        self._learner_sites = [sites[bundle] for bundle, _ in shape.learners]
        self._learners = self._spawn_learners()
        self._workers = [self._spawn_worker(sites[bundle]) for bundle in shape.workers]
        starts = []
        for learner, site in zip(self._learners, self._learner_sites, strict=True):
            state = resume and self._copy(site, resume, "resume")
            starts.append(
                learner.start.remote(config, self._copy(site, folder, "model"), agent_config, sharding, state)
            )
        if gpus and config.rollout.colocate:
            _get(starts)  # workers size their caches by the memory that is left
        _get(starts + [self._start_worker(index) for index in range(len(self._workers))])
        log.info("%d learner(s) and %d %s rollout worker(s) on %d node(s)", *self._summary())
        if resume:
            self.sync_weights()

    def roll_out(self, assignments: Sequence[RolloutRequest], temperature: float) -> list[list[Episode]]:
        """A group stays on one worker, which computes its prompt once. A dead worker's groups are done again."""
        costs = [len(one.seeds) * (len(one.problem.question) + one.rules.budget) for one in assignments]
        shares = balance(costs, len(self._workers))
        work = [([assignments[index] for index in share], temperature) for share in shares]
        pending = [worker.call.remote("generate", *part) for worker, part in zip(self._workers, work, strict=True)]
        groups: dict[int, list[Episode]] = {}
        for index, result in enumerate(pending):
            for attempt in range(_REPLACEMENTS + 1):
                try:
                    if attempt:
                        self._replace_worker(index)
                        result = self._workers[index].call.remote("generate", *work[index])
                    groups |= zip(shares[index], ray.get(result), strict=True)
                    break
                except RayActorError:
                    log.warning("Rollout worker %d died.", index)
            else:
                raise RunStopped(f"rollout worker {index} keeps dying; see Ray's logs, and check its memory")
        return [groups[index] for index in range(len(assignments))]

    def on_learners(self, method: str, *arguments: Any) -> Any:
        """Call a method of `Learner` on every rank. Returns rank 0's result."""
        shared = [ray.put(argument) for argument in arguments]
        with self._learner_lock:
            return _get([learner.call.remote(method, *shared) for learner in self._learners])[0]

    def sleep_workers(self) -> None:
        """Free shared GPUs for the learner until the next `sync_weights`."""
        if self._config.rollout.colocate:
            _survivors([worker.call.remote("sleep") for worker in self._workers])

    def sync_weights(self, workers: Sequence[Any] | None = None) -> None:
        """Pass the learner's weights to the workers through Ray's object store, a bucket at a time."""
        workers = workers or self._workers
        with self._learner_lock:
            self.on_learners("start_sync")
            _survivors([worker.call.remote("start_sync") for worker in workers])
            more = True
            while more:
                bucket, *others = [learner.call.remote("next_bucket") for learner in self._learners]
                more = any(_survivors([worker.call.remote("load", bucket) for worker in workers]))
                _get(others)

    def save(self, folder: Path, with_state: bool = False) -> None:
        """Have the learner fill `folder`, which exists, from wherever its ranks are."""
        nodes = {site.node: site for site in self._learner_sites}
        away = {node: site for node, site in nodes.items() if not site.shares(folder)}
        targets = [
            away[site.node].scratch / "save" if site.node in away else folder.absolute() for site in self._learner_sites
        ]
        with self._learner_lock:
            _get(
                [
                    one.call.remote("save", target, with_state)
                    for one, target in zip(self._learners, targets, strict=True)
                ]
            )
        for site in away.values():
            site.fetch(site.scratch / "save", folder)

    def _spawn_learners(self) -> list[Any]:
        first = self._learner_sites[0]
        group = {"MASTER_ADDR": first.address, "MASTER_PORT": str(ray.get(first.host.free_port.remote()))}
        group |= {"WORLD_SIZE": str(len(self._learner_sites)), "LOCAL_RANK": "0"}  # each sees one GPU, its own
        return [
            self._reservation.spawn(
                site,
                site.gpus[device : device + 1],
                "hybridlink.training.rl.learner:Learner",
                group | {"RANK": str(rank)},
            )
            for rank, (site, (_, device)) in enumerate(zip(self._learner_sites, self._shape.learners, strict=True))
        ]

    def _spawn_worker(self, site: Bundle) -> Any:
        return self._reservation.spawn(site, site.gpus, "rollout.distributed.worker:RolloutWorker", {})

    def _start_worker(self, index: int) -> Any:
        site = self._reservation.sites[self._shape.workers[index]]
        return self._workers[index].start.remote(
            self._config, self._copy(site, self._folder, "model"), self._agent_config
        )

    def _replace_worker(self, index: int) -> None:
        self._workers[index] = self._spawn_worker(self._reservation.revive(self._shape.workers[index]))
        ray.get(self._start_worker(index))
        self.sync_weights([self._workers[index]])
        self.replaced_workers += 1

    def _copy(self, site: Bundle, folder: Path, name: str) -> Path:
        if (site.node, name) not in self._copies:
            self._copies[site.node, name] = site.receive(folder, name)
        return self._copies[site.node, name]

    def _summary(self) -> tuple[int, int, str, int]:
        nodes = {site.node for site in self._reservation.sites}
        return len(self._learners), len(self._workers), self._config.rollout.backend, len(nodes)


def _get(references: list[Any]) -> list[Any]:
    """Fails with the first failure: the other ranks may be waiting for that one for ever."""
    pending = references
    while pending:
        done, pending = ray.wait(pending)
        ray.get(done)
    return ray.get(references)


def _survivors(references: list[Any]) -> list[Any]:
    """The results of the workers that are alive. A dead one is replaced when it is next given prompts."""
    results = []
    for reference in references:
        try:
            results.append(ray.get(reference))
        except RayActorError as error:
            if isinstance(error, RayTaskError):  # the worker lives, but the learner that owed it a bucket does not
                raise
    return results
