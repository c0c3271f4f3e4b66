"""The gradient passes through the paper link's thoughts, and a term keeps them readable."""

import dataclasses
import functools

import pytest
import torch

from hybridlink.episode import Episode, Thought
from hybridlink.errors import InputError
from hybridlink.model.agent_config import AgentConfig
from hybridlink.model.checkpoint import load_model
from hybridlink.model.reading import ThoughtReader
from hybridlink.model.weights import trainable
from hybridlink.training.rl.losses import Sample, kl_estimate
from hybridlink.training.rl.readability import read_chunks
from hybridlink.training.rl.replay import replay, replay_states
from hybridlink.training.rl.setup import check_learner
from tests.support.learner import TEMPERATURE, disturb, gradient_of_update, make_learner, roll_out, settings


@pytest.fixture(scope="module")
def episodes(dense):
    """Two episodes have spans, tool calls and sampled exits, and the third has no span."""
    model = load_model(dense)
    found = [*roll_out(model, 2, span={"exit_rule": "sampled"}), *roll_out(model, 1, text_only=True, budget=20)]
    assert [episode.latent_steps > 2 for episode in found] == [True, True, False]
    assert any(thought.logprobs for thought in found[0].of_type(Thought))
    return found


def group(episodes):
    return [[Sample(episode, advantage) for episode, advantage in zip(episodes, [1, -2, 1], strict=False)]]


def step_by_step(model, episode):
    """Return the episode's log-probs, with each latent vector computed from all that is before it."""
    layout = model.lay_out([episode])
    latents = torch.zeros(0, model.config.hidden_size)
    for place in (layout.ids < 0).nonzero().flatten().tolist():
        state = model.hidden(model.embed(layout.ids[:place], latents), [place])[-1:]
        latents = torch.cat([latents, model.think(state)])
    return model.replay(dataclasses.replace(layout, latents=latents), TEMPERATURE)


def distance(ours, theirs):
    norm = torch.nn.utils.get_total_norm
    return float(norm([ours.get(name, 0) - value for name, value in theirs.items()]) / norm(theirs.values()))


def test_enough_rounds_give_the_gradient_of_the_whole_recurrence(dense, episodes):
    model = load_model(dense)
    model.link.reader.requires_grad_(False)
    total = sum(sample.advantage * step_by_step(model, sample.episode).sum() for sample in group(episodes)[0])
    (-total / sum(len(episode.logprobs) for episode in episodes)).backward()
    whole = {name: parameter.grad for name, parameter in trainable(model).items()}

    errors = []
    for rounds in (0, 1, max(episode.latent_steps for episode in episodes)):
        learner = make_learner(dense, latent_rounds=rounds, readability=0)
        metrics, gradient = gradient_of_update(learner, group(episodes))
        assert ("link.proj1.weight" in gradient) == (rounds > 0) and metrics["clip_fraction"] == 0
        errors.append(distance(gradient, whole))
    assert errors[0] > 2 * errors[1] > 100 * errors[2] and errors[2] < 1e-5, errors


@pytest.mark.parametrize("lora", [None, {"rank": 2}])
def test_checkpointing_and_micro_batches_leave_the_gradient_as_it_is(dense, episodes, lora):
    (plain, expected), (split, gradient) = (
        gradient_of_update(make_learner(dense, latent_rounds=2, lora=lora, **changes), group(episodes))
        for changes in ({}, {"gradient_checkpointing": True, "micro_batch_tokens": 1})
    )
    assert gradient["link.proj1.weight"].any() and gradient["link.reader.weight"].any()
    assert distance(gradient, expected) < 1e-3
    assert split["readability_loss"] == pytest.approx(plain["readability_loss"], 1e-4)


def test_a_compiled_learner_has_the_same_gradient(dense, episodes, monkeypatch):
    """The graphs are traced as they are in a run, but not lowered to kernels, which takes minutes."""
    graphs = []
    compiled = functools.partial(torch.compile, backend=lambda graph, _: graphs.append(graph) or graph)
    monkeypatch.setattr(torch, "compile", compiled)
    gradients = []
    for wanted in (False, True):
        learner = make_learner(dense, latent_rounds=1, gradient_checkpointing=True, compile=wanted)
        graphs.clear()
        gradients.append(gradient_of_update(learner, group(episodes))[1])
        assert any("cross_entropy" in graph.code for graph in graphs) == wanted
    torch.compiler.reset()
    assert distance(*gradients) < 1e-4


def test_a_micro_batch_without_a_latent_step_still_gives_the_link_a_gradient_of_zero(dense, episodes):
    """Under ZeRO, the other ranks wait for it."""
    _, gradient = gradient_of_update(make_learner(dense, latent_rounds=2), group(episodes[2:]))
    link = [value for name, value in gradient.items() if name.startswith("link.")]
    assert len(link) == len([*load_model(dense).link.parameters()]) and not any(value.any() for value in link)


@pytest.mark.parametrize("rollout", [{}, {"backend": "vllm"}], ids=["on policy", "off policy"])
def test_the_gap_is_measured_on_the_recorded_vectors_and_the_ratio_on_the_new_ones(dense, episodes, rollout):
    learner = make_learner(dense, latent_rounds=1, rollout=rollout, readability=0)
    disturb(learner.model.link.parameters(), 0.3)
    thinking = episodes[:1]
    ratios = (replay(learner.model, thinking, TEMPERATURE, 1) - torch.tensor(thinking[0].logprobs)).exp()
    assert ratios.min() < 0.7
    metrics = learner.update([[Sample(thinking[0], -1)]])
    assert metrics["logprob_gap"] < 1e-5
    # Off policy, what had changed before the step is an importance weight, and only the step's own change is clipped.
    expected = ratios.clamp(max=2) if rollout else ratios.clamp(0.8, 3)
    assert metrics["loss"] == pytest.approx(expected.mean().item(), 1e-4)
    assert (metrics["clip_fraction"] == 0) == bool(rollout)


def test_the_kl_sees_a_link_that_has_moved(dense, episodes):
    learner = make_learner(dense, latent_rounds=1, kl=1)
    neutral = [[Sample(episode, 0) for episode in episodes]]
    assert gradient_of_update(learner, neutral)[0]["kl"] < 1e-6
    disturb(learner.model.link.parameters(), 0.3)
    assert gradient_of_update(learner, neutral)[0]["kl"] > 1e-3


@pytest.mark.parametrize("name", ["trained", "dense"])
def test_thoughts_are_read_as_the_inspector_reads_them(request, name, monkeypatch):
    monkeypatch.setattr("hybridlink.training.rl.readability.CHUNK_LOGITS", 4000)
    model = load_model(request.getfixturevalue(name))
    sampled = roll_out(model, 3)
    expected = [reading.ids for reading in ThoughtReader(model).read(model.lay_out(sampled).latents)]
    assert read_chunks(model, sampled) == expected and len({*map(tuple, expected)}) > 3
    assert read_chunks(model, [Episode(sampled[0].segments[:1])]) == []


@pytest.mark.parametrize("part", ["proj2", "reader"])
def test_the_readability_term_mends_thoughts_and_decoder(dense, episodes, part):
    start = load_model(dense)
    truth = read_chunks(start, episodes)

    def after_updates(readability):
        learner = make_learner(dense, latent_rounds=1, readability=readability, lr=1e-3)
        disturb(getattr(learner.model.link, part).parameters(), {"proj2": 0.3, "reader": 0.05}[part])
        for _ in range(8):
            learner.update([[Sample(episode, 1e-6) for episode in episodes]])
        readings = ThoughtReader(learner.model).read(replay_states(learner.model, episodes, 1).layout.latents.detach())
        assert sum(reading.ids == chunk for reading, chunk in zip(readings, truth, strict=True)) > len(truth) / 2
        return sum(reading.unexplained if part == "proj2" else 1 - reading.confidence for reading in readings)

    assert after_updates(1) < 0.8 * after_updates(0)


def test_episodes_without_an_advantage_do_not_dilute_the_readability_term(dense, episodes):
    samples = group(episodes)[0]
    alone, diluted = (
        gradient_of_update(make_learner(dense, latent_rounds=1), [samples + [Sample(episodes[0], 0)] * copies])[0]
        for copies in (0, 3)
    )
    assert diluted["readability_loss"] == pytest.approx(alone["readability_loss"], 1e-4)


def test_the_kl_of_stale_episodes_gets_the_importance_weight(dense, episodes):
    learner = make_learner(dense, kl=1, rollout={"backend": "vllm"})
    disturb(learner.model.backbone.parameters(), 0.02)
    stale = episodes[:1]
    with torch.no_grad():
        now, then = (replay(model, stale, TEMPERATURE, 0) for model in (learner.model, learner.reference))
    expected = ((now - then).exp().clamp(max=2) * kl_estimate(now, then)).mean()
    metrics, _ = gradient_of_update(learner, [[Sample(stale[0], 0)]])
    assert metrics["loss"] == pytest.approx(expected.item(), 1e-3) and metrics["kl"] != pytest.approx(
        metrics["loss"], 0.02
    )


def test_a_text_only_agent_is_refused(dense):
    with pytest.raises(InputError, match="latent_rounds: a text-only agent"):
        check_learner(settings(dense, latent_rounds=1), dense, AgentConfig(text_only=True))
