"""These tests cover the learner's metrics, schedule, memory and saved state."""

import dataclasses
import math

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

from hybridlink.episode import Episode, Text
from hybridlink.model.checkpoint import load_model
from hybridlink.model.weights import trainable
from hybridlink.training import throughput
from hybridlink.training.rl.losses import Sample
from tests.support.learner import disturb, gradient_of_update, make_learner, roll_out, settings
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
    def flops_per_token(**changes):
        metrics = make_learner(trained, **changes).update([[Sample(episodes[0], 1), Sample(episodes[1], 0)]])
        return metrics["mfu"] / metrics["tokens_per_second"]

    learner = make_learner(trained)
    metrics = learner.update([[Sample(episodes[0], 1)]])
    assert metrics["tokens_per_second"] > 0 and metrics["peak_memory_gib"] > 0 and "mfu" not in metrics
    monkeypatch.setattr(throughput, "card_of", lambda _: throughput.Card("one FLOP a second", 1, 1, 1))
    plain, alone = flops_per_token(), learner.update([[Sample(episodes[0], 1)]])
    weights = sum(weight.numel() for weight in learner.model.backbone.model.layers.parameters())
    assert 6 * weights < plain < 2 * 6 * weights and plain == pytest.approx(alone["mfu"] / alone["tokens_per_second"])
    assert 1.5 * plain < flops_per_token(latent_rounds=2) < 3 * plain
    assert flops_per_token(lora={"rank": 2}) == pytest.approx(plain * 2 / 3)


class HostReads(TorchFunctionMode):
    """This mode counts the reads of computed values. On a GPU, each makes the host wait."""

    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ in ("tolist", "item", "__float__", "__int__", "__bool__", "nonzero", "cpu"):
            self.count += args[0].is_floating_point()
        return function(*args, **kwargs or {})


def test_more_updates_and_micro_batches_make_the_host_wait_no_more_often(trained, episodes):
    reads = []
    for sizes in ({}, {"minibatches": 4, "micro_batch_tokens": 1}):
        learner = make_learner(trained, **sizes)
        with HostReads() as mode:
            learner.update([[Sample(episode, 1)] for episode in episodes])
        reads.append(mode.count)
    assert reads[0] == reads[1] > 0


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


@pytest.mark.parametrize(("name", "kind"), [("grpo", "trained"), ("cispo", "lookahead"), ("gspo", "trained")])
def test_logits_in_chunks_give_the_same_update_and_only_gspo_computes_them_twice(request, monkeypatch, name, kind):
    folder = request.getfixturevalue(kind)
    episodes = roll_out(load_model(folder), 3, span={"exit_rule": "sampled"} if kind == "trained" else {})
    group = [
        [Sample(with_ratio(episode, 1.3), advantage) for episode, advantage in zip(episodes, (1, -2, 1), strict=True)]
    ]

    def update():
        learner = make_learner(folder, loss=name, kl=0.1)
        disturb(learner.reference.parameters(), 0.003)
        with FlopCounterMode(display=False) as counter:
            metrics, gradient = gradient_of_update(learner, group)
        return [metrics[key] for key in ("loss", "kl", "clip_fraction")], gradient, counter.get_flop_counts()["Global"]

    whole = update()
    monkeypatch.setattr("hybridlink.model.head.CHUNK_LOGITS", 5000)
    chunked = update()
    assert chunked[0] == pytest.approx(whole[0], 1e-4) and whole[0][1] > 0
    torch.testing.assert_close(chunked[1], whole[1], atol=1e-5, rtol=1e-3)
    products = [flops[torch.ops.aten.mm] for _, _, flops in (chunked, whole)]
    assert (products[0] >= products[1]) == (name == "gspo")  # A chunk's weight gradient is an `addmm_`, not counted.
