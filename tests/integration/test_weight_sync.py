"""A learner and a worker that share a device, as Ray actors. Shared memory stands in for CUDA IPC."""

import pytest
import torch

from hybridlink.training.rl.grpo import Sample
from hybridlink.training.rl.prompts import PromptStream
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
    with connect(config, setup.folder, setup.agent_config, None) as cluster:
        yield cluster, PromptStream(config, setup.problems).draw(1), config.temperature


def step(cluster, requests, temperature):
    """Returns the log-prob gap, which is small only if the sync before has arrived."""
    (episodes,) = cluster.roll_out(requests, temperature)
    metrics = cluster.update([[Sample(one.result(), index - 1.5) for index, one in enumerate(episodes)]], 1)
    cluster.sync_weights()
    return metrics["logprob_gap"]


def test_the_learner_empties_its_cache_before_the_worker_wakes_and_after_the_sync(started):
    cluster, requests, temperature = started

    def record(learner):
        learner.events = []
        torch.cuda.empty_cache = lambda: learner.events.append("empty")

    (learner,) = cluster._learners
    learner.call(record).get()
    step(*started)
    before = learner.call(lambda learner: (len(learner.events), learner._bucket)).get()
    (episodes,) = cluster.roll_out(requests, temperature)
    assert before == (2, None)  # before the rollouts, and after the update; the last bucket is let go
    assert learner.call(lambda learner: len(learner.events)).get() == 3
    assert all(one.result() for one in episodes)


@pytest.mark.parametrize(("at_start", "reason"), [(True, "other values"), (False, "invalid device context")])
def test_a_transport_that_fails_gives_way_to_the_object_store(started, monkeypatch, logged, at_start, reason):
    class Faulty(Ipc):  # local, so that Ray sends its code along
        def receive(self, message, device):
            data = super().receive(message, device)
            if data.is_floating_point():  # the test tensor is not
                raise RuntimeError("invalid device context")
            return data + at_start

    cluster = started[0]
    monkeypatch.setattr(weight_sync, "Ipc", Faulty)
    cluster._sync._connect([0])
    assert cluster.health()["fallback_routes"] == at_start
    assert max(step(*started), step(*started)) < 1e-4
    assert cluster.health()["fallback_routes"] == 1 and reason in logged.text
