"""The paper's link learns dense thoughts, and RL can shape its exits."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hybridlink.config.generation import Rules, Sampling
from hybridlink.data.chunks import chunk_sizes, condense
from hybridlink.episode import Text, Thought
from hybridlink.model.agent_config import AgentConfig
from hybridlink.model.checkpoint import load_model, load_renderer
from hybridlink.model.links.paper import offset_signs
from hybridlink.model.reading import ThoughtReader
from hybridlink.training.paper_link import link_error
from hybridlink.training.rl.learner import Learner
from hybridlink.training.rl.losses import Sample
from hybridlink.training.sft.examples import prepare
from hybridlink.training.sft.losses import JointLoss
from rollout import Agent
from rollout.episode import generate, make_request
from rollout.loading import make_engine
from tests.support.sft import NO_SPAN, gradients, settings, total
from tests.support.tiny import EIGHT, assert_same_episode, favour, gold, rl_settings, save


@pytest.mark.parametrize(
    ("tokens", "limit", "sizes"),
    [
        ("3|+|4|=|7|;|7|*|2|=|1|4|;", 8, [6, 7]),
        ("So|,| add|.|\n|Then| stop", 8, [2, 3, 2]),
        ("It| is| |1|,|2|5|0|.|5|.| Yes", 16, [11, 1]),  # A number's punctuation ends nothing.
        (" take| |1|2| app|les| away", 3, [1, 3, 3]),  # Words stay whole.
        ("1|2|3|4|5", 2, [2, 2, 1]),
        ("1|2|+|5|=|1|7|;|9|-|4|=|5", 3, [3, 2, 3, 2, 3]),  # An equation's numbers stay whole.
        ("1|2|+|5|=|1|7|;|9|-|4|=|5", 6, [5, 3, 5]),  # Its result has a step of its own.
        ("So| x|=|1|2|+|5", 4, [1, 2, 4]),  # A word that fits comes first.
    ],
)
def test_chunks_follow_the_reasoning(tokens, limit, sizes):
    assert chunk_sizes(tokens.split("|"), limit) == sizes


@given(st.lists(st.sampled_from([" a", "b", "1", ".", ",", ";", "\n", " ", ""])), st.integers(1, 5))
def test_chunks_hold_every_token_once(pieces, limit):
    sizes = chunk_sizes(pieces, limit)
    assert sum(sizes) == len(pieces) and all(1 <= size <= limit for size in sizes)


def test_a_chunks_embedding_keeps_order_and_one_token_is_the_papers_target(model):
    one, pair, reverse = model.embed_chunks([[5], [5, 6], [6, 5]])
    table = model.embedder(torch.tensor([5, 6]))
    assert torch.equal(one, table[0]) and torch.cosine_similarity(pair, reverse, 0) < 0.8
    torch.testing.assert_close(pair, (table[0] + offset_signs(2, 32)[1] * table[1]) / math.sqrt(2))


@pytest.mark.parametrize("self_conditioned", [False, True])
def test_the_dense_loss_and_its_gradients_equal_hand_computed_values(model, self_conditioned):
    model.adopt(AgentConfig(tokens_per_thought=3))
    row = {"question": "Q", "rounds": [{"assistant": "<think><latent>1;234</latent></think>"}]}
    (episode,) = condense([gold(model, row)], model.renderer, 3)
    renderer, lm_head, table = model.renderer, model.backbone.lm_head, model.backbone.get_input_embeddings()
    prompt, chunks = episode.segments[0].ids, [renderer.encode("1;"), renderer.encode("234")]
    labels = [
        renderer.think,
        renderer.latent,
        chunks[0][0],
        chunks[1][0],
        renderer.end_latent,
        renderer.end_think,
        renderer.end_of_turn,
    ]
    inputs, first = [*table(torch.tensor(prompt + labels))], len(prompt) + 2
    inputs[first : first + 2] = model.embed_chunks(chunks)
    targets = torch.stack(inputs[first : first + 3]).detach()
    hidden = model.hidden(torch.stack(inputs), [len(inputs)])
    if self_conditioned:
        inputs[first : first + 2] = model.link(hidden[first - 1 : first + 1])
        hidden = model.hidden(torch.stack(inputs), [len(inputs)])
    nll = -lm_head(hidden[len(prompt) - 1 : -1]).log_softmax(-1)[range(7), labels]
    latents = model.link(hidden[first - 1 : first + 2])
    errors = link_error(latents, targets)
    read = lm_head(model.link.reader(latents[:2])).flatten(0, 1).log_softmax(-1)
    decoder = -read[range(6), [*chunks[0], renderer.end_latent, *chunks[1]]].mean()
    expected = (nll.sum() + nll[4]) / 8 + errors.mean() + errors[-1] + decoder

    loss = JointLoss(3, rounds=int(self_conditioned))
    ours = total(loss, model, [episode])
    torch.testing.assert_close(ours, expected)
    torch.testing.assert_close(gradients(ours, model), gradients(expected, model), atol=1e-5, rtol=1e-4)
    assert total(loss, model, [gold(model, NO_SPAN)]).isfinite()


def test_a_dense_model_gives_the_same_replies_in_fewer_passes_and_its_thoughts_can_be_read(dense):
    model = load_model(dense)
    reader = ThoughtReader(model)
    for row, episode in zip(
        EIGHT, Agent.from_pretrained(dense).run_many(row["question"] for row in EIGHT), strict=True
    ):
        spelled = gold(model, row)
        assert (episode.output, episode.latent_steps, spelled.latent_steps) == (spelled.output, 3, 9)
        for thought, expected in zip(episode.of_type(Thought), spelled.of_type(Thought), strict=True):
            readings = reader.read(thought.latents)
            assert [token for reading in readings for token in reading.ids] == expected.ids
            assert all(reading.confidence > 0.5 > reading.unexplained for reading in readings)
    assert all(reading.unexplained > 0.5 for reading in reader.read(torch.randn(4, 64, generator=torch.manual_seed(0))))


def test_a_share_of_rows_is_text_and_spans_out_of_bounds_are_reported(base, eight, tmp_path, monkeypatch):
    warnings = []
    monkeypatch.setattr("hybridlink.utils.console.log.warning", lambda text, *values: warnings.append(text % values))
    (episodes,) = prepare(settings(base, eight, tmp_path, tokens_per_thought=3, text_share=0.25)).examples
    renderer, _ = load_renderer(base)
    spoken = [renderer.decode([token for text in episode.of_type(Text) for token in text.ids]) for episode in episodes]
    assert (
        sum("Plan: add" in text and not episode.latent_steps for text, episode in zip(spoken, episodes, strict=True))
        == 2
    )
    assert warnings == ["6 of 12 spans could not be generated within `span` (2 to 200 steps); the data's take 1 to 2."]


SAMPLED = Rules(budget=40, span={"exit_rule": "sampled", "min_steps": 2, "max_steps": 5})


def sampled_episodes(model, count=24):
    requests = [make_request(model, "Q", SAMPLED, Sampling(temperature=1.4), seed) for seed in range(count)]
    return requests, generate(make_engine(model), requests)


def test_sampled_exits_are_scored_as_they_are_replayed(model):
    favour(model, dict.fromkeys([model.renderer.think, model.renderer.latent, model.renderer.end_latent], 9))
    requests, episodes = sampled_episodes(model)
    thoughts = [thought for episode in episodes for thought in episode.of_type(Thought)]
    assert {thought.exit for thought in thoughts} == {"anchor", "max_steps", "cut"}
    assert all(len(thought.logprobs) == max(thought.steps - 2, 0) + (thought.exit == "anchor") for thought in thoughts)
    expected = torch.tensor([value for episode in episodes for value in episode.logprobs])
    torch.testing.assert_close(model.replay(model.lay_out(episodes), 1.4), expected, atol=1e-4, rtol=0)
    assert_same_episode(generate(make_engine(model), requests[3:4])[0], episodes[3])
    first = [(thought.steps == 2, math.exp(thought.logprobs[0])) for thought in thoughts if thought.logprobs]
    assert sum(left for left, _ in first) == pytest.approx(sum(p if left else 1 - p for left, p in first), rel=0.2)


def test_rl_can_shorten_spans_through_the_exit_alone(model, eight, tmp_path):
    folder = save(model, tmp_path / "start")
    learner = Learner(
        rl_settings(folder, eight, tmp_path, lr=1e-2, minibatches=1).learner_settings,
        folder,
        model.agent_config,
        None,
        None,
    )
    renderer = learner.model.renderer
    favour(learner.model, {renderer.think: 30, renderer.latent: 30, renderer.end_latent: 28})
    steps = []
    for _ in range(6):
        # Cut after the first span, the episodes differ in nothing but its length.
        episodes = sampled_episodes(learner.model)[1]
        for episode in episodes:
            del episode.segments[3:]
        assert {tuple(text.ids) for episode in episodes for text in episode.of_type(Text)} == {
            (renderer.think, renderer.latent)
        }
        steps.append(sum(episode.latent_steps for episode in episodes) / len(episodes))
        learner.update([[Sample(episode, steps[-1] - episode.latent_steps) for episode in episodes]])
    assert steps[-1] < steps[0] - 1, steps
