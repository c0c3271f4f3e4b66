"""These tests generate merged thoughts with an untrained lookahead link on the hf back end."""

from dataclasses import replace

import pytest
import torch

from hybridlink.config.generation import Rules, Sampling
from hybridlink.episode import Prompt, Text, Thought
from hybridlink.errors import InputError
from rollout.engine.sequence import Request
from rollout.episode import generate, make_request, next_turn
from tests.support.engines import engine_for, finish, solo, together
from tests.support.tiny import assert_same_episode, favour, make_lookahead_model, restless

HOT = Sampling(temperature=1)


@pytest.fixture
def merging(tmp_path):
    return restless(make_lookahead_model(tmp_path))


def ask(seed, sampling=HOT, **rules):
    prompt = Prompt([7, 8, 9, *range(20, 20 + seed)], "", opens_think=True)
    return Request(prompt, Rules(**{"budget": 40, "span": {"min_steps": 2, "max_steps": 6}} | rules), sampling, seed)


def thoughts_of(episodes):
    return [thought for episode in episodes for thought in episode.of_type(Thought)]


def assert_same_with_chunks(ours, theirs):
    for first, second in zip(ours, theirs, strict=True):
        assert_same_episode(first, second)
        assert [own.chunk_ids for own in thoughts_of([first])] == [own.chunk_ids for own in thoughts_of([second])]
        assert first.logprobs == pytest.approx(second.logprobs, abs=1e-3)


@torch.no_grad()
def assert_chunks_follow_from_the_link(model, episode, confidence=0.3):
    """Compute every chunk and vector again from one uncached pass, with all the earlier tokens as the history."""
    hidden, tokens, position = model.hidden_of(model.lay_out([episode])), [], 0
    for segment in episode.segments:
        if not isinstance(segment, Thought):
            tokens, position = tokens + segment.ids, position + len(segment.ids)
            continue
        for step, chunk in enumerate(segment.chunk_ids):
            arguments = (
                hidden[None, position + step - 1],
                torch.tensor([[*tokens, chunk[0]]]),
                torch.tensor([confidence]),
            )
            (expected,), (vector,) = model.lookahead.think(model.embedder, *arguments)
            assert chunk == expected[expected >= 0].tolist()
            torch.testing.assert_close(segment.latents[step], vector, atol=1e-4, rtol=0)
            tokens += chunk
        tokens += [model.renderer.end_latent] * segment.closed
        position += segment.steps + segment.closed


@pytest.mark.parametrize("family", ["llama", "bloom"])
def test_chunks_are_the_links_and_replay_gives_their_logprobs(tmp_path, family):
    model = restless(make_lookahead_model(tmp_path, family=family))
    episodes = together(model, [ask(seed, Sampling(temperature=0.9)) for seed in range(5)])
    thoughts = thoughts_of(episodes)
    assert {size for thought in thoughts for size in thought.chunks} == {1, 2, 3, 4}
    assert {"anchor", "max_steps"} <= {thought.exit for thought in thoughts}
    assert all(2 <= thought.steps <= 6 for thought in thoughts if thought.closed)
    assert all(len(thought.logprobs) == thought.steps + (thought.exit == "anchor") for thought in thoughts)
    assert not {token for thought in thoughts for token in thought.ids} & {*model.renderer.anchors}
    for episode in episodes:
        assert_chunks_follow_from_the_link(model, episode)
    recorded = [value for episode in episodes for value in episode.logprobs]
    assert model.replay(model.lay_out(episodes), 0.9).tolist() == pytest.approx(recorded, abs=2e-4)


@pytest.mark.parametrize("graphs", [False, True])
def test_neither_the_batch_nor_eviction_nor_graphs_change_a_thought(merging, graphs, logged):
    samplings = [HOT, Sampling(), Sampling(temperature=1.3, top_k=20), HOT]
    batch = [ask(seed, sampling, confidence=0.1 * seed) for seed, sampling in enumerate(samplings, 1)]
    engine = engine_for(merging, graphs, cache_tokens=112, prefill_chunk=9)
    assert_same_with_chunks(generate(engine, batch), solo(merging, batch))
    assert engine.core.hf.scheduler.evictions and not logged.records


def test_confidence_is_the_dial_and_one_merges_nothing(merging):
    sizes = []
    for confidence in (0, 0.3, 1):
        thoughts = thoughts_of(together(merging, [ask(seed, confidence=confidence) for seed in range(3)]))
        sizes.append(sum(len(thought.ids) for thought in thoughts) / sum(thought.steps for thought in thoughts))
    assert sizes[0] > sizes[1] > sizes[2] == 1


def test_a_later_turn_reads_the_merged_tokens_and_shares_their_cache(merging):
    engine = engine_for(merging)
    (first,) = finish(engine, [ask(1, draft="none")])
    computed, request = engine.core.positions_computed, next_turn(first, "And?", first.request)
    request = replace(request, prompt=replace(request.prompt, opens_think=True))
    (second,) = finish(engine, [request])
    assert first.episode().merged_tokens and second.episode().last_turn().merged_tokens
    assert engine.core.positions_computed - computed == len(second.ids) - len(first.ids)
    assert_chunks_follow_from_the_link(merging, second.episode())


def test_a_turn_cannot_stop_inside_a_thought(merging):
    renderer, stop = merging.renderer, min(merging.renderer.stop_ids)
    favour(merging, {renderer.latent: 20, stop: 10})
    (sequence,) = finish(engine_for(merging), [replace(ask(0), top_logprobs=2)])
    episode = sequence.episode()
    thoughts = [*episode.of_type(Thought)]
    assert thoughts and not any(stop in thought.ids for thought in thoughts)
    assert all(thought.closed for thought in thoughts[:-1]) and (thoughts[-1].closed or episode.end == "budget")
    assert merging.replay(merging.lay_out([episode]), 1).tolist() == pytest.approx(episode.logprobs, abs=2e-4)
    assert len(sequence.top_logprobs) == sum(len(text.ids) for text in episode.of_type(Text))


def test_a_thought_that_repeats_its_tokens_ends_as_a_loop(merging):
    favour(merging, {merging.renderer.latent: 60, 50: 50})
    (episode,) = solo(merging, [ask(0, confidence=1, loop_window=10, span={"max_steps": 0})])
    assert (episode.end, episode.segments[-1].exit, episode.segments[-1].ids) == ("loop", "cut", [50] * 11)


@pytest.mark.parametrize("graphs", [False, True])
def test_a_rewritten_thought_is_plain_vectors_whose_tokens_the_link_no_longer_sees(merging, graphs):
    request = replace(ask(1), rewrite=lambda _, latents: -latents[:2])
    (sequence,) = finish(engine_for(merging, graphs), [request])
    episode = sequence.episode()
    closed = [thought for thought in episode.of_type(Thought) if thought.closed]
    assert closed and all(thought.steps == 2 and not (thought.merged or thought.ids) for thought in closed)
    if not episode.merged_tokens:
        assert [*sequence.tokens] == [token for token in sequence.ids if token >= 0]
    layout = merging.lay_out([episode])
    text = (layout.slots == 1).nonzero()[:, 0]
    logprobs = merging.head(merging.hidden_of(layout)[text - 1], layout.ids[text], layout.logit_mask[text])
    recorded = [value for part in episode.of_type(Text) for value in part.logprobs]
    assert logprobs.tolist() == pytest.approx(recorded, abs=2e-4)


def test_a_checkpoint_that_only_drafts_opens_no_span_and_writes_no_untrained_anchor(merging):
    update = {"text_only": True, "untrained_anchors": ("<think>", "</think>")}
    merging.adopt(merging.agent_config.model_copy(update=update))
    (episode,) = solo(merging, [make_request(merging, "Add", Rules(budget=30), HOT, 0)])
    assert not {*episode.segments[-1].ids} & {*merging.renderer.anchors} and episode.text_tokens == 30
    with pytest.raises(InputError, match="only to draft"):
        solo(merging, [ask(0)])


@pytest.mark.parametrize("rules", [{"confidence": 0.5}, {"draft": "link"}], ids=str)
def test_the_lookahead_links_options_are_refused_without_one(model, rules):
    with pytest.raises(InputError, match=f"{next(iter(rules))}: .*no lookahead link"):
        solo(model, [ask(0, **rules)])
