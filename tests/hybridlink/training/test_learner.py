"""These tests cover the learner's metrics, schedule, memory and saved state."""

import dataclasses
import math
import sys

import pytest
import torch

from hybridlink.episode import Episode, Text
from hybridlink.model.checkpoint import load_model
from hybridlink.model.weights import trainable
from hybridlink.training.rl.losses import Sample
from tests.support.learner import make_learner, roll_out, settings
from tests.support.tiny import save


@pytest.fixture(scope="module")
def episodes(trained):
    return roll_out(load_model(trained), 4)


def with_ratio(episode, ratio):
    """Change the record so that the learner seems to give each token `ratio` times its probability."""
    segments = [
        dataclasses.replace(part, logprobs=[value - math.log(ratio) for value in part.logprobs])
        if isinstance(part, Text)
        else part
        for part in episode.segments
    ]
    return Episode(segments, episode.end)


@pytest.mark.parametrize(("ratio", "advantage", "share"), [(1.5, 1, 1), (1.5, -1, 0), (0.5, 1, 0), (0.5, -1, 1)])
def test_a_token_counts_as_clipped_only_if_it_moved_the_way_of_its_advantage(
    trained, episodes, ratio, advantage, share
):
    metrics = make_learner(trained).update([[Sample(with_ratio(episodes[0], ratio), advantage)]])
    assert metrics["clip_fraction"] == share and (metrics["grad_norm"] == 0) == share


@pytest.mark.parametrize("advantage", [1, -1])
def test_gspo_does_not_clip_an_episode_for_the_samplers_rounding(trained, episodes, advantage):
    rounded = with_ratio(episodes[0], 1 + 0.002 * advantage)  # This is bf16's error, and several times GSPO's bounds.
    metrics = make_learner(trained, loss="gspo").update([[Sample(rounded, advantage)]])
    assert metrics["clip_fraction"] == 0 and metrics["grad_norm"] > 0
    assert metrics["logprob_gap"] == pytest.approx(0.002, 0.05)


def test_the_entropy_estimate_agrees_with_the_whole_distribution(model, tmp_path):
    learner = make_learner(save(model, tmp_path / "start"), temperature=0.3)
    sampled = roll_out(model, 8, 0.3, text_only=True, loop_window=0)
    layout = model.lay_out(sampled)
    places = layout.sampled.nonzero().squeeze(1)
    logits = model.head.logits(model.hidden_of(layout)[places - 1]) / 0.3
    exact = torch.distributions.Categorical(logits=model.head.mask_logits(logits, layout.logit_mask[places])).entropy()
    metrics = learner.update([[Sample(episode, 0) for episode in sampled]])
    assert metrics["updates"] == 0 and metrics["entropy"] == pytest.approx(exact.mean().item(), rel=0.1)


def test_throughput_counts_the_episodes_that_train(trained, episodes, monkeypatch):
    learner, seen = make_learner(trained), []
    metrics = learner.update([[Sample(episodes[0], 1)]])
    assert metrics["tokens_per_second"] > 0 and metrics["peak_memory_gib"] > 0 and "mfu" not in metrics
    monkeypatch.setattr("hybridlink.training.throughput.Throughput.measure", lambda _, *work: seen.append(work) or {})
    for variant in (learner, make_learner(trained, latent_rounds=2), make_learner(trained, lora={"rank": 2})):
        variant.update([[Sample(episodes[0], 1), Sample(episodes[1], 0)]])
    (tokens, flops), (tokens_with_rounds, flops_with_rounds), (_, flops_with_lora) = seen
    assert flops_with_lora == pytest.approx(flops * 2 / 3)
    weights = sum(weight.numel() for weight in learner.model.backbone.model.layers.parameters())
    assert tokens == tokens_with_rounds == episodes[0].length
    assert 6 * weights * tokens < flops < 2 * 6 * weights * tokens and 1.5 * flops < flops_with_rounds < 3 * flops


def test_the_updates_of_a_step_are_read_back_once(trained, episodes, monkeypatch):
    """On a GPU, each of these calls makes the host wait."""
    learner, events = make_learner(trained, minibatches=4, micro_batch_tokens=1), []

    def recorded(owner, name):
        method = getattr(owner, name)

        def call(*arguments):
            if "/rl/" in sys._getframe(1).f_code.co_filename:
                events.append(name)
            return method(*arguments)

        monkeypatch.setattr(owner, name, call)

    for name in ("tolist", "item", "__float__", "__int__", "__bool__", "nonzero", "cpu", "backward"):
        recorded(torch.Tensor, name)
    learner.update([[Sample(episode, 1)] for episode in episodes])
    assert events == ["tolist", *["backward"] * 4, "tolist"]  # The host reads the gap, and then the metrics.


@pytest.mark.parametrize(
    ("changes", "shares"),
    [
        ({}, [1] * 6),
        ({"warmup_steps": 4}, [0.25, 0.5, 0.75, 1, 1, 1]),
        ({"warmup_steps": 2, "lr_schedule": "linear"}, [0.5, 1, 1, 0.75, 0.5, 0.25]),
        ({"warmup_steps": 3, "lr_schedule": "cosine"}, [1 / 3, 2 / 3, 1, 1, 0.75, 0.25]),
        ({"warmup_steps": 10, "lr_schedule": "cosine"}, [0.1, 0.2, 0.3, 0.4, 0.5, 0.6]),
    ],
)
def test_the_schedule_equals_hand_computed_values(changes, shares):
    config = settings(lr=2, steps=6, **changes)
    assert [config.lr_at(step) / 2 for step in range(1, 7)] == pytest.approx(shares)


def test_a_resumed_and_extended_run_steps_at_the_rate_of_the_longer_schedule(trained, episodes, tmp_path):
    schedule = {"lr": 1e-3, "lr_schedule": "linear", "warmup_steps": 2, "weight_decay": 0}
    groups = [[Sample(episodes[0], 1)]]
    first, straight = make_learner(trained, steps=2, **schedule), make_learner(trained, steps=6, **schedule)
    before = first.model.head.weight.detach().clone()
    first.update(groups, 1)
    # The first step of Adam moves a weight by the learning rate.
    assert (first.model.head.weight - before).abs().max().item() == pytest.approx(5e-4, 1e-2)
    first.save(tmp_path, with_state=True)
    straight.update(groups, 1)
    resumed = make_learner(trained, resume=tmp_path, steps=6, **schedule)
    groups = [[Sample(roll_out(resumed.model, 1)[0], -1)]]
    assert resumed.update(groups, 4)["lr"] == straight.update(groups, 4)["lr"] == pytest.approx(7.5e-4)
    torch.testing.assert_close(trainable(resumed.model), trainable(straight.model), atol=0, rtol=0)
