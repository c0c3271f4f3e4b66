"""These tests give the worker pool workers that follow a script."""

import asyncio

import pytest

from hybridlink.config.generation import Rules
from hybridlink.data.problems import Problem
from hybridlink.errors import RunStopped
from hybridlink.training.rl.prompts import RolloutRequest
from rollout.distributed.handles import ActorDied
from rollout.distributed.worker_pool import WorkerPool


class Scripted:
    """A worker finishes its jobs one by one, and raises `error` after `limit` of them. An episode is its seed."""

    def __init__(self, limit=None, error=None):
        self.limit, self.error, self.seeds = limit, error or ActorDied(), []

    async def stream(self, method, jobs):
        for index, job in enumerate(jobs):
            await asyncio.sleep(0)
            if len(self.seeds) == self.limit:
                raise self.error
            self.seeds.append(job.seed)
            yield [(index, job.seed)]


def group(seeds, budget=10):
    return RolloutRequest(Problem("0", "Q", ("7",)), "math", Rules(budget=budget), seeds)


def roll_out(workers, *steps, spares=()):
    """Start the groups of all the steps at once, and return their episodes."""
    spares = iter(spares)
    pool = WorkerPool(workers, lambda index: workers.__setitem__(index, next(spares)))

    async def run():
        groups = [futures for requests in steps for futures in pool.roll_out(requests, 1)]
        return await asyncio.gather(*(asyncio.gather(*futures) for futures in groups))

    return asyncio.run(run())


def test_groups_stay_whole_and_even_out_the_load():
    workers, requests = [Scripted(), Scripted()], [group(range(2)), group(range(2, 4), 100), group(range(4, 6))]
    assert roll_out(workers, requests) == [[0, 1], [2, 3], [4, 5]]
    assert [worker.seeds for worker in workers] == [[2, 3], [0, 1, 4, 5]]


def test_a_lost_worker_is_replaced_once_and_costs_only_its_unfinished_episodes():
    spare = Scripted()
    assert roll_out([Scripted(2)], [group(range(2))], [group(range(2, 4))], spares=[spare]) == [[0, 1], [2, 3]]
    assert sorted(spare.seeds) == [1, 3]


def test_a_worker_that_keeps_dying_stops_the_run_unless_it_makes_progress():
    assert roll_out([Scripted(1)], [group(range(6))], spares=[Scripted(1) for _ in range(5)]) == [[*range(6)]]
    with pytest.raises(RunStopped, match="worker 0 keeps dying"):
        roll_out([Scripted(0)], [group(range(1))], spares=[Scripted(0) for _ in range(3)])


def test_a_workers_error_reaches_whoever_waits():
    with pytest.raises(ValueError, match="NaN"):
        roll_out([Scripted(), Scripted(0, ValueError("NaN"))], [group(range(1)), group(range(1, 2))])
