"""These tests run a rollout worker and its learner in one process."""

import asyncio
import copy
import dataclasses

import pytest
import torch

from hybridlink.episode import Text, Thought
from hybridlink.errors import InputError
from hybridlink.model.weights import merged_weights, trainable
from hybridlink.training.rl.losses import Sample
from hybridlink.training.rl.replay import replay, replay_states
from hybridlink.training.rl.setup import prepare
from rollout.distributed.learner_rank import LearnerRank
from rollout.distributed.placement import PlacementPlan, plan_placement
from rollout.distributed.transports import Broadcast, Ipc, ObjectStore
from rollout.distributed.weight_sync import Route, plan_routes
from rollout.distributed.worker import Job
from tests.support.in_process import LocalWorker
from tests.support.learner import disturb
from tests.support.tiny import EIGHT, assert_same_episode, rl_settings, write_rows


@pytest.fixture
def build(trained, eight, tmp_path):
    def build(data=eight, **changes):
        config = rl_settings(trained, data, tmp_path, minibatches=1, **changes)
        setup = prepare(config)
        learner = LearnerRank(config.learner_settings, setup.folder, setup.agent_config, None, None)
        worker = LocalWorker(config.worker_settings, setup.folder, setup.agent_config)
        return learner, worker, setup.prompts.draw(2)

    return build


@pytest.mark.parametrize("lora", [None, {"rank": 2}])
def test_a_large_update_reaches_a_sleeping_worker_link_included(build, lora):
    learner, worker, requests = build(lora=lora)
    before = worker.generate(requests, 1.4)[0][0]
    old_link = copy.deepcopy(learner.model.link)
    disturb(trainable(learner.model).values(), 0.015)  # This is little enough that it still opens spans.
    disturb(learner.model.link.parameters(), 0.03)
    assert learner.update([[Sample(before, 0)]])["logprob_gap"] > 1e-3

    worker.sleep()
    assert not any(parameter.numel() for parameter in worker.model.parameters())
    learner.start_sending(True)
    worker.start_sync()
    while shapes := learner.pack_next():
        worker.receive(ObjectStore.name, shapes, learner.send(ObjectStore.name))
    worker.finish_sync(1)
    after = worker.generate(requests, 1.4)[0][0]
    assert after.latent_steps and learner.update([[Sample(after, 0)]])["logprob_gap"] < 1e-4

    # The gap takes the vectors as they were recorded, so only computing them again shows whose link made them.
    recorded, recomputed = (replay_states(learner.model, [after], rounds).layout.latents for rounds in (0, 1))
    torch.testing.assert_close(recomputed, recorded, atol=1e-4, rtol=0)
    learner.model.link = old_link
    assert (replay_states(learner.model, [after], 1).layout.latents - recorded).abs().max() > 0.01


def interrupted(worker, request, weights, passes):
    """Return a greedy episode that meets new weights after so many forward passes."""

    async def run():
        until = worker.engine.core.batches_computed + passes
        finished = asyncio.ensure_future(anext(worker.stream([Job(request, 0, 0)])))
        while worker.engine.core.batches_computed < until:
            await asyncio.sleep(0)
        worker.load_weights(weights)
        return (await finished)[0][1]

    return asyncio.run(run())


def test_an_unfinished_episode_goes_on_under_new_weights_and_its_segments_say_which(build):
    learner, worker, (request, _) = build(rollout={"max_staleness": 1})
    plain = worker.generate([request], 0)[0][0]
    opening = len(plain.segments[1].ids)
    same = interrupted(worker, request, merged_weights(learner.model, learner.dtype), opening + 2)
    assert_same_episode(same, plain)
    stamps = [(type(part), part.policy_version) for part in same.segments if isinstance(part, Text | Thought)]
    assert stamps[:3] == [(Text, 0), (Thought, 0), (Text, 1)] and stamps[-1] == (Text, 1)

    disturb(trainable(learner.model).values(), 0.015)
    mixed = interrupted(worker, request, merged_weights(learner.model, learner.dtype), opening + 2)
    gaps = (replay(learner.model, [mixed], 1, 0) - torch.tensor(mixed.logprobs)).abs()
    # Nothing of the old weights' KV cache is left: what follows the sync is exactly the new policy's.
    assert gaps[:opening].max() > 1e-4 > gaps[opening:].max()


def test_episodes_come_back_one_by_one(build):
    _, worker, (request, _) = build()
    short = dataclasses.replace(request, rules=request.rules.model_copy(update={"budget": 3}))

    async def arrivals():
        stream = worker.stream([Job(request, 0, 0), Job(short, 0, 0)])
        return [[index for index, _ in finished] async for finished in stream]

    assert asyncio.run(arrivals()) == [[1], [0]]


@pytest.mark.parametrize(("chosen", "expected"), [(None, "the row's"), ("the user's", "the user's")])
def test_a_rows_system_message_reaches_the_model(build, tmp_path, chosen, expected):
    data = write_rows(tmp_path / "rows.jsonl", [row | {"system": "the row's"} for row in EIGHT])
    _, worker, requests = build(data, system_prompt=chosen, rules={"budget": 2})
    prompt = worker.generate(requests, 0)[0][0].segments[0]
    assert worker.model.renderer.decode(prompt.ids).startswith(f"<|im_start|>system\n{expected}\n")


def plan(gpus, **changes):
    config = rl_settings("model", "data", "output", **changes)
    return plan_placement(config.rollout, config.learners, gpus)


PAIRS = {"backend": "vllm", "vllm": {"tensor_parallel": 2}}


def test_devices_are_shared_out():
    assert plan(0) == PlacementPlan([1], [(0, 0)], [0])
    assert plan(4, rollout=PAIRS) == PlacementPlan([2, 2], [(0, 0), (0, 1), (1, 0), (1, 1)], [0, 1])
    assert plan(4, rollout=PAIRS | {"colocate": False}) == PlacementPlan([1, 1, 2], [(0, 0), (1, 0)], [2])
    assert plan(2, rollout={"max_staleness": 1}) == PlacementPlan([1, 1], [(0, 0)], [1])
    with pytest.raises(InputError, match="need 8 GPUs; there are 4"):
        plan(4, learners=8)
    with pytest.raises(ValueError, match="max_staleness needs `colocate: false`"):
        plan(2, rollout={"max_staleness": 1, "colocate": True})


def test_a_workers_place_picks_its_transport():
    assert plan_routes(plan(4, rollout=PAIRS), [0, 1], True) == [Route(Ipc, 0, [0]), Route(Ipc, 2, [1])]
    assert plan_routes(plan(4, rollout={"colocate": False}), [0, 1], True) == [Route(Broadcast, 0, [0, 1])]
    mixed = plan(3, learners=1, rollout={"workers": 3})
    assert plan_routes(mixed, [0, 2], True) == [Route(Ipc, 0, [0]), Route(Broadcast, 0, [2])]  # Worker 1 is dead.
    assert plan_routes(mixed, [0, 1, 2], False) == [Route(ObjectStore, 0, [0, 1, 2])]
