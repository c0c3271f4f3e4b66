"""A learner and a worker share a device, as Ray actors. Shared memory stands in for CUDA IPC."""

import asyncio

import pytest
import torch

from hybridlink.training.rl.losses import Sample
from hybridlink.training.rl.setup import prepare
from rollout.distributed import weight_sync
from rollout.distributed.cluster import connect
from rollout.distributed.transports import Ipc
from tests.support.tiny import rl_settings

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def started(trained, eight):
    config = rl_settings(trained, eight, "unused", lr=1e-3, minibatches=1, rollout={"weight_transport": "direct"})
    setup = prepare(config)
    with connect(config.cluster_settings, setup.folder, setup.agent_config, None) as cluster:
        yield cluster, setup.prompts.draw(1), config.temperature


def roll_out(cluster, requests, temperature):
    async def group():
        return await asyncio.gather(*cluster.roll_out(requests, temperature)[0])

    return asyncio.run(group())


def step(cluster, requests, temperature):
    """Return the log-prob gap, which is small only if the sync before has arrived."""
    episodes = roll_out(cluster, requests, temperature)
    metrics = cluster.update([[Sample(episode, index - 1.5) for index, episode in enumerate(episodes)]], 1)
    cluster.sync_weights()
    return metrics["logprob_gap"]


def test_the_learner_leaves_the_worker_its_memory_after_an_update_and_after_a_sync(started):
    cluster, requests, temperature = started

    def imitate_cuda_cache(learner):
        """A CPU has no caching allocator, so this flag stands for the memory that one would hold."""
        torch.cuda.empty_cache = lambda: setattr(learner, "caches", False)

    (learner,) = cluster._learners
    learner.call(imitate_cuda_cache).get()
    episodes = roll_out(cluster, requests, temperature)
    learner.call(setattr, "caches", True).get()
    cluster.update([[Sample(episode, index - 1.5) for index, episode in enumerate(episodes)]], 1)
    assert not learner.call(getattr, "caches").get()
    cluster.sync_weights()
    learner.call(setattr, "caches", True).get()  # The sync's buckets were freed into the cache.
    assert all(episode.end for episode in roll_out(cluster, requests, temperature))
    assert learner.call(lambda learner: (learner.caches, learner._bucket)).get() == (False, None)


@pytest.mark.parametrize(("at_start", "reason"), [(True, "other values"), (False, "invalid device context")])
def test_a_transport_that_fails_gives_way_to_the_object_store(started, monkeypatch, logged, at_start, reason):
    class Faulty(Ipc):  # It is local, so that Ray sends its code along.
        def receive(self, message, device):
            data = super().receive(message, device)
            if data.is_floating_point():  # The test tensor holds integers.
                raise RuntimeError("invalid device context")
            return data + at_start

    cluster = started[0]
    monkeypatch.setattr(weight_sync, "Ipc", Faulty)
    cluster._sync._connect([0])
    assert cluster.health()["fallback_routes"] == at_start
    assert max(step(*started), step(*started)) < 1e-4
    assert cluster.health()["fallback_routes"] == 1 and reason in logged.text
