"""Speculative decoding must change nothing but the number of forward passes."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch

from hybridlink.config.generation import Rules, Sampling
from hybridlink.episode import Prompt, Text, Thought
from hybridlink.model.checkpoint import load_model
from rollout.engine import drafts
from rollout.engine.drafts import ngram_guess
from rollout.engine.sequence import Request
from rollout.episode import generate, make_request
from tests.support.engines import engine_for, finish, together
from tests.support.tiny import EIGHT, Adder, assert_same_episode, favour, make_lookahead_model

HOT = Sampling(temperature=1)
WORDS = [40, 42, 44]


def terse(folder, **options):
    """Make a random model that writes mostly three tokens, as does its link, so that many drafts are right."""
    model = make_lookahead_model(folder, **options)
    renderer = model.renderer
    anchors = dict.fromkeys(renderer.anchors, 8) | {renderer.latent: 10, renderer.end_think: 9}
    favour(model, dict(zip(WORDS, (10, 9, 8), strict=True)) | anchors | dict.fromkeys(renderer.stop_ids, 3))
    with torch.no_grad():
        model.link.word_head.bias[model.link.vocabulary == WORDS[0]] = 20
    return model


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    return terse(tmp_path_factory.mktemp("base"))


def ask(seed, draft, sampling=HOT, **rules):
    rules = Rules(**{"budget": 30 + seed, "loop_window": 0, "draft": draft} | rules)
    return Request(Prompt([7, *WORDS, *WORDS[: seed % 3]], "", opens_think=seed == 3), rules, sampling, seed)


def plain(requests):
    return [replace(request, rules=request.rules.model_copy(update={"draft": "none"})) for request in requests]


def saved(episodes):
    return sum(episode.kv_positions - episode.forward_passes for episode in episodes)


@pytest.mark.parametrize(("family", "graphs"), [("llama", False), ("gemma2", True), ("bloom", False)])
@pytest.mark.parametrize("draft", ["link", "ngram"])
def test_a_seeded_episode_is_the_same_with_and_without_drafts(tmp_path, family, graphs, draft, logged):
    model = terse(tmp_path, family=family, **{"final_logit_softcapping": None} if family == "gemma2" else {})
    samplings = [Sampling(), HOT, HOT, Sampling(temperature=1.4, top_k=5, top_p=0.95)]
    batch = [ask(seed, draft, sampling) for seed, sampling in enumerate(samplings)]
    engine = engine_for(model, graphs, draft_threshold=0, cache_tokens=80)
    drafted, expected = generate(engine, batch), together(model, plain(batch))
    assert saved(drafted) > 15 and not saved(expected) and sum(episode.latent_steps for episode in drafted)
    for ours, theirs in zip(drafted, expected, strict=True):
        assert_same_episode(ours, theirs)
    assert engine.core.hf.scheduler.evictions and not logged.records


@pytest.mark.parametrize("draft", ["link", "ngram"])
def test_the_counted_passes_are_those_that_ran_and_replay_gives_the_logprobs(shared, draft):
    engine = engine_for(shared, draft_threshold=0)
    (episode,) = generate(engine, [ask(1, draft, text_only=True)])
    assert engine.core.batches_computed == episode.forward_passes < 0.8 * episode.kv_positions
    assert shared.replay(shared.lay_out([episode]), 1).tolist() == pytest.approx(episode.logprobs, abs=2e-4)


def test_verified_samples_follow_the_backbones_distribution(shared):
    """The first token's draft is the same in every episode, so a bias towards it would show in the pairs."""
    requests = [replace(ask(2, "ngram", budget=2, text_only=True), seed=seed) for seed in range(1500)]
    episodes = [own.episode() for own in finish(engine_for(shared, draft_threshold=0, max_batch=500), requests)]
    counts = Counter(tuple(episode.segments[-1].ids) for episode in episodes)
    assert saved(episodes) == sum(count for pair, count in counts.items() if pair[0] == WORDS[2]) > 30
    pairs = [(first, second) for first in WORDS for second in WORDS]
    prompt, text = episodes[0].segments
    texts = [Text([*pair], "", logit_mask=text.logit_mask[:1] * 2) for pair in pairs]
    layout = shared.lay_out([replace(episodes[0], segments=[prompt, text]) for text in texts])
    for pair, probability in zip(pairs, shared.replay(layout, 1).view(-1, 2).sum(1).exp().tolist(), strict=True):
        expected = probability * len(episodes)
        assert abs(counts[pair] - expected) < 4 * expected**0.5 + 1


def test_rejected_positions_never_serve_as_a_prefix(shared):
    engine = engine_for(shared, draft_threshold=0)
    (sequence,) = finish(engine, [ask(1, "ngram", text_only=True)])
    ids, computed = sequence.ids, engine.core.positions_computed
    assert computed > len(ids)
    prompts = [Prompt([*ids[:end], word, 7], "") for end in range(6, len(ids), 3) for word in WORDS]
    forks = [replace(ask(0, "none", budget=1), prompt=prompt) for prompt in prompts]
    for episode in generate(engine, forks):
        assert shared.replay(shared.lay_out([episode]), 1).tolist() == pytest.approx(episode.logprobs, abs=2e-4)
    assert engine.core.positions_computed - computed <= 2 * len(forks)


def test_drafts_stop_at_calls_stop_strings_and_budgets(trained, monkeypatch):
    model = load_model(trained, "cpu")
    requests = [make_request(model, row["question"], Rules(draft="ngram"), Sampling(), 0) for row in EIGHT[:1]]
    requests[1:] = [replace(requests[0], stop=("print",)), replace(requests[0], rules=Rules(draft="ngram", budget=17))]
    expected = together(model, plain(requests), [Adder()])
    whole = [token for token in model.lay_out(expected[:1]).ids.tolist() if token >= 0]
    # This lookup knows the whole episode, so its drafts run on past every place where accepting has to stop.
    monkeypatch.setattr(drafts, "ngram_guess", lambda tokens: (own := whole[len(tokens) :][:7], [1] * len(own)))
    drafted = together(model, requests, [Adder()])
    assert saved(drafted[:1]) > drafted[0].text_tokens / 2 and drafted[0].tool_calls == 1
    assert [episode.end for episode in drafted] == ["eos", "stop", "budget"]
    for ours, theirs in zip(drafted, expected, strict=True):
        assert_same_episode(ours, theirs)


@pytest.mark.parametrize("graphs", [False, True])
def test_a_trained_link_merges_its_thoughts_and_drafts_its_calls_and_answers(lookahead, graphs):
    model = load_model(lookahead, "cpu")
    requests = [make_request(model, row["question"], Rules(), Sampling(), 0) for row in EIGHT[:2]]
    drafted = together(model, requests, [Adder()], graphs=graphs)
    for ours, theirs in zip(drafted, together(model, plain(requests), [Adder()], graphs=graphs), strict=True):
        assert_same_episode(ours, theirs)
        assert (ours.end, ours.tool_calls) == ("eos", 1) and ours.merged_tokens > ours.latent_steps
        assert saved([ours]) > ours.text_tokens / 3


@pytest.mark.parametrize(("family", "graphs"), [("llama", False), ("llama", True), ("bloom", False)])
def test_drafted_chunks_leave_a_merged_thought_as_it_was_and_save_its_passes(tmp_path, family, graphs):
    """The link's one word closes a chunk, so a draft has several steps, of which the backbone agrees with some."""
    model = terse(tmp_path, family=family)
    shape = model.agent_config.lookahead.model_copy(update={"closing": (WORDS[0],)})
    model.agent_config = model.agent_config.model_copy(update={"lookahead": shape})
    model.link.is_closing[WORDS[0] + 1] = True
    drafted = 0
    for request in (ask(seed, "link") for seed in range(4)):
        engine = engine_for(model, graphs, draft_threshold=0)
        (episode,) = generate(engine, [request])
        assert_same_episode(episode, *together(model, plain([request])))
        forced = sum(thought.exit == "max_steps" for thought in episode.of_type(Thought))  # These share a pass.
        assert graphs or engine.core.batches_computed == episode.forward_passes - forced
        drafted += sum(thought.drafted for thought in episode.of_type(Thought))
    assert drafted > 5


def test_requests_with_penalties_or_masks_draft_nothing(shared):
    request, allowed = ask(1, "ngram", text_only=True), torch.ones(shared.renderer.size, dtype=torch.bool)
    changes = [{"sampling": Sampling(repetition_penalty=1.1)}, {"presence_penalty": 0.1}, {"top_logprobs": 1}]
    batch = [replace(request, **change) for change in [*changes, {"allowed_tokens": lambda _: allowed}, {}]]
    assert [saved([episode]) > 0 for episode in together(shared, batch, draft_threshold=0)] == [False] * 4 + [True]


def test_drafts_shorten_as_the_batch_grows(shared):
    request = ask(0, "ngram", Sampling(), text_only=True)
    alone, few, many = (saved(together(shared, [request] * size)) / size for size in (1, 4, 32))
    assert alone > few > many == 0


def test_a_sequence_whose_drafts_keep_failing_stops_drafting(tmp_path):
    model = make_lookahead_model(tmp_path)
    favour(model, dict.fromkeys(model.renderer.stop_ids, -9))
    with torch.no_grad():
        model.link.word_head.bias[5] = 99  # The link is sure of a token that the backbone seldom writes.
    engine = engine_for(model, draft_threshold=0.3)
    (episode,) = generate(engine, [ask(0, "link", budget=60, text_only=True)])
    assert 0 < engine.core.positions_computed - episode.length < 15


def test_lookup_continues_the_latest_longest_match():
    tokens, probabilities = ngram_guess(np.array([1, 2, 3, 4, 9, 2, 5, 1, 2, 6, 7, 2, 8, 1, 2]))
    assert tokens == [6, 7, 2, 8, 1, 2, 6] and probabilities[0] == 0.5 and probabilities == sorted(probabilities)
    assert ngram_guess(np.array([1, 2, 3])) == ngram_guess(np.array([1])) == ([], [])
