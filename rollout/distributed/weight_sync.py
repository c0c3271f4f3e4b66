"""The learner's weights go to the workers a bucket at a time, by the transport that their places allow."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from hybridlink.model.weights import Shapes
from hybridlink.utils.console import log
from rollout.distributed.handles import Actor, ActorDied, Pending, gather
from rollout.distributed.learner_rank import LearnerRank
from rollout.distributed.placement import PlacementPlan
from rollout.distributed.transports import Broadcast, Endpoint, Ipc, ObjectStore, Transport
from rollout.distributed.worker import RolloutWorker

Worker = Actor[RolloutWorker]


@dataclass(frozen=True)
class Route:
    kind: type[Transport]
    sender: int  # This is a learner's rank.
    receivers: list[int]  # These are workers' indices.


def plan_routes(plan: PlacementPlan, workers: Sequence[int], direct: bool) -> list[Route]:
    """A worker reads from the rank on its own first device, if there is one. Rank 0 broadcasts to the others."""
    if not direct:
        return [Route(ObjectStore, 0, list(workers))]
    ranks = {place: rank for rank, place in enumerate(plan.learners)}
    beside = {worker: ranks.get((plan.workers[worker], 0)) for worker in workers}
    routes = [Route(Ipc, rank, [worker]) for worker, rank in beside.items() if rank is not None]
    apart = [worker for worker, rank in beside.items() if rank is None]
    return routes + [Route(Broadcast, 0, apart)] * bool(apart)


class WeightSync:
    """`workers` is the cluster's own list, in which dead ones are replaced. `meeting_point` is a port of rank 0's."""

    def __init__(
        self,
        learners: list[Actor[LearnerRank]],
        workers: list[Worker],
        plan: PlacementPlan,
        direct: bool,
        meeting_point: Callable[[], tuple[str, int]],
    ) -> None:
        self._learners, self._workers, self._plan, self._direct = learners, workers, plan, direct
        self._meeting_point = meeting_point
        self.routes: list[Route] = []
        self._connected: list[Worker] = []
        self._connect(range(len(workers)))

    @property
    def fallback_routes(self) -> int:
        """Count the direct routes that have fallen back to the object store."""
        return sum(self._direct and route.kind is ObjectStore for route in self.routes)

    def to_all(self, version: int) -> None:
        """Send the weights to every live worker. A dead one is replaced when it is next given prompts."""
        alive = self._start(range(len(self._workers)))
        if [self._workers[index] for index in alive] != self._connected:
            self._connect(alive)
        self.routes = self._send(self.routes, version)

    def to_newcomer(self, index: int, version: int) -> None:
        """Send the weights to a new worker, which joins the direct routes at the next `to_all`."""
        self._send([Route(ObjectStore, 0, self._start([index]))], version)

    def _start(self, indices: Sequence[int]) -> list[int]:
        """Pause these workers, and return those that are alive."""
        calls = [self._workers[index].call(RolloutWorker.start_sync) for index in indices]
        return [index for index, call in zip(indices, calls, strict=True) if _survived(call)]

    def _connect(self, indices: Sequence[int]) -> None:
        self.routes = [self._checked(route) for route in plan_routes(self._plan, indices, self._direct)]
        self._connected = [self._workers[index] for index in indices]

    def _checked(self, route: Route) -> Route:
        """Open the route and send a known tensor along it. If that fails, the object store takes its place."""
        if route.kind is ObjectStore:
            return route
        sender, receivers = self._learners[route.sender], [self._workers[index] for index in route.receivers]
        name = route.kind.name
        transport = Broadcast(*self._meeting_point(), 1 + len(receivers)) if route.kind is Broadcast else route.kind()
        try:
            opening = [
                worker.call(Endpoint.open_transport, transport, rank) for rank, worker in enumerate(receivers, 1)
            ]
            gather([sender.call(Endpoint.open_transport, transport, 0), *opening])
            probe = sender.call(Endpoint.send_probe, name).as_argument()
            checks = [worker.call(Endpoint.check_probe, name, probe) for worker in receivers]
            gather([sender.call(Endpoint.finish_send, name), *checks])
        except Exception as error:
            return self._fall_back(route, error)
        return route

    def _send(self, routes: list[Route], version: int) -> list[Route]:
        """Send all buckets. Return the routes, with the object store for any that failed on the way."""
        senders = {route.sender for route in routes}
        gather(learner.call(LearnerRank.start_sending, rank in senders) for rank, learner in enumerate(self._learners))
        while None not in (packed := gather(learner.call(LearnerRank.pack_next) for learner in self._learners)):
            shapes = packed[min(senders, default=0)] or {}
            deliveries = [self._deliver(route, shapes) for route in routes]
            routes = [self._confirm(route, shapes, calls) for route, calls in zip(routes, deliveries, strict=True)]
        receivers = [self._workers[index] for route in routes for index in route.receivers]
        for call in [worker.call(RolloutWorker.finish_sync, version) for worker in receivers]:
            _survived(call)
        return routes

    def _deliver(self, route: Route, shapes: Shapes) -> list[Pending[None]]:
        """Start one bucket on its way. Return the receivers' calls, and then the sender's."""
        sender, name = self._learners[route.sender], route.kind.name
        message = sender.call(LearnerRank.send, name).as_argument()
        calls = [self._workers[index].call(RolloutWorker.receive, name, shapes, message) for index in route.receivers]
        return [*calls, sender.call(Endpoint.finish_send, name)]

    def _confirm(self, route: Route, shapes: Shapes, calls: list[Pending[None]]) -> Route:
        """Wait for a delivery. Workers that a direct route has failed get the bucket through the object store."""
        errors: dict[int, Exception] = {}
        for place, call in enumerate(calls):
            try:
                _survived(call)
            except Exception as error:
                if route.kind is ObjectStore:
                    raise
                errors[place] = error
        if not errors:
            return route
        fallback = self._fall_back(route, errors[min(errors)])
        missed = Route(
            ObjectStore, route.sender, [index for place, index in enumerate(route.receivers) if place in errors]
        )
        self._confirm(missed, shapes, self._deliver(missed, shapes))
        return fallback

    def _fall_back(self, route: Route, error: Exception) -> Route:
        reason = str(getattr(error, "cause", error)).strip().partition("\n")[0] or type(error).__name__
        log.warning(
            "The %s transport to rollout worker(s) %s failed (%s). Using Ray's object store, which is slower.",
            route.kind.name,
            ", ".join(map(str, route.receivers)),
            reason[:300],
        )
        self._learners[route.sender].call(Endpoint.close_transport, route.kind.name)
        for index in route.receivers:
            self._workers[index].call(Endpoint.close_transport, route.kind.name)
        return Route(ObjectStore, route.sender, route.receivers)


def _survived(call: Pending[None]) -> bool:
    with suppress(ActorDied):
        call.get()
        return True
    return False
