"""HybridRL's arithmetic and its learner, in one process."""

import dataclasses
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hybridlink.episode import Episode, Observation, Text
from hybridlink.errors import InputError, RunStopped
from hybridlink.model.weights import trainable, weights_to_save
from hybridlink.training.batching import micro_batches
from hybridlink.training.rl import grpo
from hybridlink.training.rl.grpo import Sample
from hybridlink.training.rl.learner import Learner
from hybridlink.training.rl.prompts import PromptStream
from hybridlink.training.rl.setup import prepare
from rewards import groups
from rollout.distributed.placement import PlacementPlan, plan_placement
from rollout.distributed.worker import RolloutWorker
from tests.support.tiny import assert_same_episode, files_limited_to, rl_settings


@pytest.fixture
def build(trained, eight, tmp_path):
    def build(**changes):
        config = rl_settings(trained, eight, tmp_path, **{"minibatches": 1} | changes)
        setup = prepare(config)
        worker = RolloutWorker(config, setup.folder, setup.agent_config)
        assignments = PromptStream(config, setup.problems).draw(2)
        return Learner(config, setup.folder, setup.agent_config, None, None), worker, assignments, setup

    return build


def test_advantages():
    assert grpo.advantages([1, 0, 0, 0]) == pytest.approx([1.5, -0.5, -0.5, -0.5], abs=1e-5)
    assert grpo.advantages([0.2] * 8) == [0] * 8 and grpo.advantages([0.1] * 3) == [0] * 3
    assert grpo.advantages([1.0]) == [0]


def test_the_objective_equals_hand_computed_values():
    ratios = torch.tensor([1.0, 1.5, 0.5, 0.5, 2.0, 9.0])
    objective = grpo.surrogate(ratios.log(), torch.zeros(6), torch.tensor([2.0, 2, 2, -2, -2, -2]), 0.2, 3.0)
    assert objective.tolist() == pytest.approx([2, 2.4, 1, -1.6, -4, -6])
    assert grpo.importance_weights(ratios.log(), torch.zeros(6), 1.8).tolist() == pytest.approx(
        [1, 1.5, 0.5, 0.5, 1.8, 1.8]
    )
    assert grpo.kl_estimate(torch.tensor([-1.0, -2]), torch.tensor([-1.0, -1])).tolist() == pytest.approx(
        [0, math.e - 2]
    )


@pytest.mark.parametrize("changes", [{}, {"micro_batch_tokens": 1, "gradient_checkpointing": True}])
def test_the_loss_counts_sampled_tokens_only_and_skipped_episodes_too(build, changes):
    learner, worker, assignments, _ = build(temperature=0.6, **changes)
    (good, bad, neutral, _), _ = worker.generate(assignments, 0.6)
    assert good.tool_calls and good.latent_steps
    tokens = good.sampled_tokens + bad.sampled_tokens + neutral.sampled_tokens
    model = learner.model
    plain = (
        -(2 * model.replay(model.lay_out([good]), 0.6).sum() - model.replay(model.lay_out([bad]), 0.6).sum()) / tokens
    )
    norm = torch.nn.utils.get_total_norm(torch.autograd.grad(plain, list(trainable(model).values())))
    link = [parameter.clone() for parameter in model.link.parameters()]

    metrics = learner.update([[Sample(good, 2), Sample(bad, -1)], [Sample(neutral, 0)]])
    assert metrics["loss"] == pytest.approx(-(2 * good.sampled_tokens - bad.sampled_tokens) / tokens, abs=1e-4)
    assert metrics["grad_norm"] == pytest.approx(float(norm), rel=1e-2)
    assert metrics["logprob_gap"] < 1e-5 and all(map(torch.equal, link, model.link.parameters()))


def shifted(episode, by):
    segments = [
        dataclasses.replace(part, logprobs=[value + by for value in part.logprobs]) if isinstance(part, Text) else part
        for part in episode.segments
    ]
    return Episode(segments, episode.end)


@pytest.mark.parametrize(("shift", "weight"), [(0.5, math.exp(-0.5)), (-3.0, 2.0)])
def test_a_sampler_that_differs_is_measured_and_corrected(build, shift, weight):
    learner, worker, assignments, _ = build(rollout={"overlap": True, "colocate": False})
    metrics = learner.update([[Sample(shifted(worker.generate(assignments, 1.4)[0][0], shift), 1)]])
    assert (metrics["logprob_gap"], metrics["loss"]) == pytest.approx((abs(shift), -weight), abs=1e-4)


def test_the_kl_term_pulls_back_to_the_reference(build):
    learner, worker, assignments, _ = build(kl=1.0, lr=2e-4)
    episodes = worker.generate(assignments, 1.4)[0]
    neutral = [[Sample(episode, 0) for episode in episodes]]
    with torch.no_grad():
        learner.model.backbone.model.norm.weight *= 0.8
    values = [learner.update(neutral)["kl"] for _ in range(4)]
    assert 0 < values[-1] < values[0]


def test_equal_rewards_change_no_weight_and_a_nan_stops_the_run(build):
    learner, worker, assignments, _ = build()
    episodes = worker.generate(assignments, 1.4)[0]
    before = weights_to_save(learner.model, torch.float32)
    assert (
        learner.update([[Sample(episode, 0) for episode in episodes]])["updates"] == learner.update([])["updates"] == 0
    )
    torch.testing.assert_close(weights_to_save(learner.model, torch.float32), before, atol=0, rtol=0)
    with pytest.raises(RunStopped, match="not finite"):
        learner.update([[Sample(episodes[0], math.nan)]])


def test_a_failed_write_of_the_optimizer_is_a_plain_error(build, trained, tmp_path):
    learner, worker, assignments, _ = build()
    learner.update([[Sample(worker.generate(assignments, 1)[0][0], 1)]])
    size = (trained / "model.safetensors").stat().st_size * 3 // 2
    with files_limited_to(size), pytest.raises(OSError, match="Is the disk full"):
        learner.save(tmp_path / "step-1", with_state=True)


@pytest.mark.parametrize("lora", [None, {"rank": 2}])
def test_a_large_update_reaches_a_sleeping_worker_link_included(build, lora):
    learner, worker, assignments, _ = build(lora=lora)
    before = worker.generate(assignments, 1.4)[0][0]
    torch.manual_seed(0)
    with torch.no_grad():
        for parameter in (*trainable(learner.model).values(), *learner.model.link.parameters()):
            parameter += 0.03 * torch.randn_like(parameter)
    assert learner.update([[Sample(before, 0)]])["logprob_gap"] > 0.01
    worker.sleep()
    learner.start_sync()
    worker.start_sync()
    while worker.load(learner.next_bucket()):
        pass
    after = worker.generate(assignments, 1.4)[0][0]
    assert learner.update([[Sample(after, 0)]])["logprob_gap"] < 1e-4
    worker.engine.model = worker.engine.memory.model = learner.model
    assert_same_episode(after, worker.generate(assignments, 1.4)[0][0], tolerance=1e-3)


def test_an_episode_that_cannot_be_judged_leaves_its_group_and_is_counted(build, monkeypatch):
    _, worker, (assignment, _), setup = build()
    good = worker.generate([assignment], 0)[0][0]
    cut = Episode(good.segments[:2], "budget")
    broken = Episode([*good.segments, Observation([5], "", "python", "failed")], "eos")
    overflowed = Episode(good.segments, "invalid:observation_overflow")
    scored = [groups.score_group(assignment, [bad, cut, good], setup.reward) for bad in (broken, overflowed)]
    for group in scored:
        assert [sample.episode for sample in group.samples()] == [cut, good]
        assert [sample.advantage for sample in group.samples()] == pytest.approx([-(0.5**0.5), 0.5**0.5], abs=1e-5)
    scored.append(groups.score_group(assignment, [broken, good], setup.reward))
    monkeypatch.setattr(groups, "reward", lambda *_: 1 / 0)
    scored.append(groups.score_group(assignment, [good, good], setup.reward))
    metrics = groups.step_metrics(scored)
    names = ("dropped_groups", "zero_variance_groups", "tool_failures", "overflows", "reward_failures")
    assert [metrics[name] for name in names] == [1, 1, 2, 1, 2]
    assert (metrics["reward"], metrics["accuracy"]) == pytest.approx(((3 * 1.1 - 2) / 5, 3 / 5))


def test_each_task_has_its_share_and_its_budget(trained, eight, tmp_path):
    data = [
        {"path": str(eight), "weight": 3},
        {"path": "generated", "weight": 1, "budget": 7, "span": {"max_steps": 5}},
    ]
    config = rl_settings(trained, eight, tmp_path).model_dump() | {"data": data}
    config = type(rl_settings(trained, eight, tmp_path))(**config)
    problems = prepare(config).problems
    drawn = PromptStream(config, problems).draw(12)
    assert sorted((one.rules.budget, one.rules.span.max_steps) for one in drawn) == [(7, 5)] * 3 + [(90, None)] * 9
    assert len({seed for one in drawn for seed in one.seeds}) == 48
    assert PromptStream(config, problems, drawn=5).draw(7) == drawn[5:]


@given(st.lists(st.integers(1, 100), min_size=1, max_size=30), st.integers(1, 4), st.integers(1, 300))
def test_micro_batches_hold_everything_once_with_equal_passes(lengths, ranks, limit):
    plan = micro_batches(lengths, ranks, limit)
    shares = [share for passes in plan for share in passes]
    loads = [sum(lengths[index] for index in share) for share in shares]
    assert sorted(index for share in shares for index in share) == list(range(len(lengths)))
    assert len(plan) == ranks and len({len(passes) for passes in plan}) == 1
    assert all(load <= limit or len(share) == 1 for load, share in zip(loads, shares, strict=True))
    assert max(loads) - min(loads) <= max(lengths)


def test_devices_are_shared_out(tmp_path):
    def shape(gpus, **changes):
        return plan_placement(rl_settings("m", "d", tmp_path, **changes), gpus)

    pairs = {"backend": "vllm", "vllm": {"tensor_parallel": 2}}
    assert shape(0) == PlacementPlan([1], [(0, 0)], [0])
    assert shape(4, rollout=pairs) == PlacementPlan([2, 2], [(0, 0), (0, 1), (1, 0), (1, 1)], [0, 1])
    assert shape(4, rollout=pairs | {"colocate": False}) == PlacementPlan([1, 1, 2], [(0, 0), (1, 0)], [2])
    with pytest.raises(InputError, match="need 8 GPUs; Ray has 4"):
        shape(4, learners=8)
