"""These tests run HybridRL's arithmetic and its learner in one process."""

import dataclasses
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hybridlink.episode import Episode, Text
from hybridlink.errors import RunStopped
from hybridlink.model.weights import trainable, weights_to_save
from hybridlink.training.batching import micro_batches
from hybridlink.training.rl import losses
from hybridlink.training.rl.losses import Sample
from tests.support.learner import make_learner, roll_out
from tests.support.tiny import files_limited_to


def test_advantages():
    assert losses.advantages([1, 0, 0, 0]) == pytest.approx([1.5, -0.5, -0.5, -0.5], abs=1e-5)
    assert losses.advantages([0.2] * 8) == [0] * 8 and losses.advantages([0.1] * 3) == [0] * 3
    assert losses.advantages([1.0]) == [0]


def test_the_objective_equals_hand_computed_values():
    ratios = torch.tensor([1.0, 1.5, 0.5, 0.5, 2.0, 9.0])
    objective = losses.surrogate(ratios, torch.tensor([2.0, 2, 2, -2, -2, -2]), 0.2, 0.2, 3.0)
    assert objective.tolist() == pytest.approx([2, 2.4, 1, -1.6, -4, -6])
    assert losses.importance_weights(ratios.log(), torch.zeros(6), 1.8).tolist() == pytest.approx(
        [1, 1.5, 0.5, 0.5, 1.8, 1.8]
    )
    assert losses.kl_estimate(torch.tensor([-1.0, -2]), torch.tensor([-1.0, -1])).tolist() == pytest.approx(
        [0, math.e - 2]
    )


@pytest.mark.parametrize("changes", [{}, {"micro_batch_tokens": 1, "gradient_checkpointing": True}])
def test_the_loss_counts_sampled_tokens_only_and_skipped_episodes_too(trained, changes):
    learner = make_learner(trained, temperature=0.6, **changes)
    good, bad, neutral = roll_out(learner.model, 3, 0.6)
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
def test_a_sampler_that_differs_is_measured_and_corrected(trained, shift, weight):
    learner = make_learner(trained, rollout={"max_staleness": 1, "colocate": False})
    metrics = learner.update([[Sample(shifted(roll_out(learner.model, 1)[0], shift), 1)]])
    assert (metrics["logprob_gap"], metrics["loss"]) == pytest.approx((abs(shift), -weight), abs=1e-4)


def test_the_kl_term_pulls_back_to_the_reference(trained):
    learner = make_learner(trained, kl=1.0, lr=2e-4)
    episodes = roll_out(learner.model, 4)
    neutral = [[Sample(episode, 0) for episode in episodes]]
    with torch.no_grad():
        learner.model.backbone.model.norm.weight *= 0.8
    values = [learner.update(neutral)["kl"] for _ in range(4)]
    assert 0 < values[-1] < values[0]


def test_equal_rewards_change_no_weight_and_a_nan_stops_the_run(trained):
    learner = make_learner(trained)
    episodes = roll_out(learner.model, 4)
    before = weights_to_save(learner.model, torch.float32)
    assert (
        learner.update([[Sample(episode, 0) for episode in episodes]])["updates"] == learner.update([])["updates"] == 0
    )
    torch.testing.assert_close(weights_to_save(learner.model, torch.float32), before, atol=0, rtol=0)
    with pytest.raises(RunStopped, match="not finite"):
        learner.update([[Sample(episodes[0], math.nan)]])


def test_a_failed_write_of_the_optimizer_is_a_plain_error(trained, tmp_path):
    learner = make_learner(trained)
    learner.update([[Sample(roll_out(learner.model, 1)[0], 1)]])
    size = (trained / "model.safetensors").stat().st_size * 3 // 2
    with files_limited_to(size), pytest.raises(OSError, match="Is the disk full"):
        learner.save(tmp_path / "step-1", with_state=True)


@given(st.lists(st.integers(1, 100), min_size=1, max_size=30), st.integers(1, 4), st.integers(1, 300))
def test_micro_batches_hold_everything_once_with_equal_passes(lengths, ranks, limit):
    plan = micro_batches(lengths, ranks, limit)
    shares = [share for passes in plan for share in passes]
    loads = [sum(lengths[index] for index in share) for share in shares]
    assert sorted(index for share in shares for index in share) == list(range(len(lengths)))
    assert len(plan) == ranks and len({len(passes) for passes in plan}) == 1
    assert all(load <= limit or len(share) == 1 for load, share in zip(loads, shares, strict=True))
    assert max(loads) - min(loads) <= max(lengths)
