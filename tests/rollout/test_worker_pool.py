"""The driver's end of the rollout workers, with workers that do what the test says."""

import queue
from types import SimpleNamespace

import pytest

from hybridlink.config.generation import Rules
from hybridlink.data.problems import Problem
from hybridlink.errors import RunStopped
from hybridlink.training.rl.prompts import RolloutRequest
from rollout.distributed.handles import ActorDied
from rollout.distributed.worker_pool import WorkerPool

WAIT = 60


class Scripted:
    """Each order is the seeds whose episodes end next, or an error. An episode is its seed."""

    def __init__(self, *orders):
        self.jobs, self.orders = {}, queue.Queue()
        for order in orders:
            self.orders.put(order)

    def call(self, method, jobs, seconds):
        self.jobs |= {job.seed: job.key for job in jobs}
        return SimpleNamespace(get=self.reply)

    def reply(self):
        try:
            order = self.orders.get(timeout=0.01)
        except queue.Empty:
            return []
        if isinstance(order, Exception):
            raise order
        return [(self.jobs[seed], seed) for seed in order]


def group(seeds, budget=10):
    return RolloutRequest(Problem("0", "Q", ("7",)), "math", Rules(budget=budget), seeds)


@pytest.fixture
def pool(request):
    def pool(workers, spares=()):
        spares = iter(spares)
        pool = WorkerPool(workers, lambda index: workers.__setitem__(index, next(spares)))
        request.addfinalizer(pool.close)
        return pool

    return pool


def test_an_episode_arrives_while_the_rest_of_its_group_runs(pool):
    ((first, second),) = pool([Scripted([1])]).submit([group(range(2))], 1)
    assert second.result(WAIT) == 1 and not first.done()


def test_groups_stay_whole_and_even_out_the_load(pool):
    workers = [Scripted([2, 3]), Scripted([0, 1, 4, 5])]
    futures = pool(workers).submit([group(range(2)), group(range(2, 4), budget=100), group(range(4, 6))], 1)
    assert [[one.result(WAIT) for one in episodes] for episodes in futures] == [[0, 1], [2, 3], [4, 5]]


def test_a_lost_worker_costs_only_its_unfinished_episodes(pool):
    spare = Scripted([1, 3])
    (futures,) = pool([Scripted([0, 2], ActorDied())], [spare]).submit([group(range(4))], 1)
    assert [one.result(WAIT) for one in futures] == [0, 1, 2, 3] and spare.jobs.keys() == {1, 3}


def test_a_worker_that_keeps_dying_stops_the_run(pool):
    first, *spares = (Scripted(ActorDied()) for _ in range(4))
    workers = pool([first], spares)
    ((future,),) = workers.submit([group(range(1))], 1)
    with pytest.raises(RunStopped, match="worker 0 keeps dying"):
        future.result(WAIT)
    with pytest.raises(RunStopped, match="worker 0 keeps dying"):
        workers.submit([group(range(1))], 1)


def test_a_workers_error_reaches_all_who_wait(pool):
    futures = pool([Scripted(), Scripted(ValueError("NaN"))]).submit([group(range(1)), group(range(1, 2))], 1)
    assert [str(one.exception(WAIT)) for (one,) in futures] == ["NaN"] * 2
