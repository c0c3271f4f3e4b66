import gc
import random
import weakref
from dataclasses import replace

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from hybridlink.config.generation import Rules, Sampling
from hybridlink.episode import Prompt, Thought
from hybridlink.errors import InputError
from rollout.engine.pages import PAGE_SIZE
from rollout.engine.sequence import Mode, Request
from rollout.envs.base import ToolEnvironment
from rollout.episode import generate, run_episode
from tests.support.engines import engine_for, together
from tests.support.tiny import assert_same_episode, make_model, restless
from tests.support.uncached import assert_equals_uncached

HOT = Sampling(temperature=1)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {name: restless(make_model(tmp_path_factory.mktemp(name), family=name)) for name in ("qwen3", "gemma2")}


def words(rng, count):
    return [rng.randrange(5, 200) for _ in range(count)]


def ask(ids, budget, seed=0, history=()):
    rules = Rules(budget=budget, span={"min_steps": 1, "max_steps": 5}, loop_window=0)
    return Request(Prompt(ids, "", opens_think=True), rules, HOT, seed, tuple(history))


def fork(rng, episode, seed):
    """Ask for a new turn after any part of an episode. Sometimes a latent vector changes, which no id shows."""
    history = episode.segments[: rng.randint(1, len(episode.segments))]
    spans = [index for index, part in enumerate(history) if isinstance(part, Thought) and part.steps]
    if spans and rng.random() < 0.5:
        index = rng.choice(spans)
        latents = history[index].latents.clone()
        latents[rng.randrange(len(latents))] *= -1
        history[index] = replace(history[index], latents=latents)
    return ask(words(rng, rng.randint(1, 4)), rng.randint(1, 20), seed, history)


@settings(max_examples=12, phases=[Phase.generate])  # A seed does not shrink.
@given(st.integers(0, 1 << 30), st.sampled_from(["qwen3", "gemma2"]), st.booleans())
def test_paged_equals_uncached_under_eviction_and_forking(models, seed, family, static_buffers):
    rng, model = random.Random(seed), models[family]
    sizes = {"cache_tokens": rng.randint(110, 200), "max_batch": rng.randint(2, 6), "prefill_chunk": rng.randint(3, 50)}
    engine = engine_for(model, static_buffers, **sizes, draft_threshold=0)
    system, sequences = words(rng, rng.randint(0, 40)), []
    while len(sequences) < 14 or any(sequence.mode is not Mode.DONE for sequence in sequences):
        if len(sequences) < 14 and rng.random() < 0.5:
            parents = [sequence.episode() for sequence in sequences if len(sequence.ids) < 80]
            fresh = ask(system + words(rng, rng.randint(1, 20)), rng.randint(5, 40), len(sequences))
            request = fork(rng, rng.choice(parents), len(sequences)) if parents and rng.random() < 0.6 else fresh
            if rng.random() < 0.15:
                request = replace(request, rules=request.rules.model_copy(update={"draft": "ngram"}))
            sequences.append(engine.core.add(request, keep=rng.random() < 0.3))
        if rng.random() < 0.01:
            engine.core.reset_cache()
        engine.core.advance()
    for sequence in sequences:
        assert_equals_uncached(model, sequence.episode())
        engine.core.drop(sequence)
    assert engine.core.hf.cache.pool.available == engine.core.hf.cache.pool.count


def test_80_000_tokens_hold_one_sequence_of_16_000_beside_63_of_1_000(tmp_path):
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
    model, rng = restless(make_model(tmp_path, max_position_embeddings=16_384, **sizes)), random.Random(0)
    engine = engine_for(model, cache_tokens=80_000, prefill_chunk=80_000)
    sequences = [engine.core.add(ask(words(rng, length - 3), 4)) for length in [16_000, *[1000] * 63]]
    for _ in range(3):
        engine.core.advance()
        assert len(engine.core.cached) == 64
    engine.core.advance()
    assert [(own.end, len(own.ids) - 1) for own in sequences] == [("budget", 16_000), *[("budget", 1000)] * 63]
    assert (engine.core.batches_computed, engine.core.hf.scheduler.evictions) == (4, 0)
    assert all(len(pool) * PAGE_SIZE == 80_000 + PAGE_SIZE for pool in engine.core.hf.cache.store.layers[0])


@pytest.mark.parametrize("family", ["llama", "bloom"])
def test_a_prefix_is_shared_through_latent_positions(tmp_path, family):
    model = restless(make_model(tmp_path, family=family))
    history = together(model, [ask([7, 8, 9], 70)])[0]
    assert history.latent_steps > 10
    copies = [
        [replace(own, latents=own.latents.clone()) if getattr(own, "steps", 0) else own for own in history.segments]
    ]
    engine = engine_for(model)
    episodes = generate(engine, [ask([seed + 10], 5, seed, [history.segments, *copies][seed % 2]) for seed in range(4)])
    assert engine.core.positions_computed == history.length + 4 * 5
    for episode in episodes:
        assert_equals_uncached(model, episode)


def test_a_finished_sequences_pages_serve_a_later_one(models):
    engine, request = engine_for(models["qwen3"]), ask(words(random.Random(0), 50), 1)
    first, second = generate(engine, [request]), generate(engine, [request])
    assert engine.core.positions_computed == 51
    assert_same_episode(*first, *second)


@pytest.mark.parametrize("family", ["llama", "bloom"])
def test_what_cannot_fit_fails_alone_and_names_the_option(tmp_path, family):
    model = restless(make_model(tmp_path, family=family))
    engine = engine_for(model, cache_tokens=40)
    requests = [ask([5] * 50, 3), ask([6] * 30, 30), ask([7] * 30, 11), ask([8] * 9, 9)]
    done = {}
    with pytest.raises(InputError, match=r"KV cache holds 40; raise engine\.cache_tokens"):
        for index, episode in engine.as_completed(run_episode(engine, ToolEnvironment(), own) for own in requests):
            done[index] = episode
    assert sorted(done) == [2, 3] and not engine.core.cached
    for index, episode in done.items():
        assert_same_episode(episode, together(model, [requests[index]])[0])


def test_a_cache_that_the_device_cannot_hold_names_the_option(models):
    with pytest.raises(InputError, match=r"lower engine\.cache_tokens"):
        together(models["qwen3"], [ask([5], 1)], cache_tokens=10**15)


def test_sleep_frees_the_cache_and_the_graphs_and_running_sequences_go_on(models):
    model, request = models["qwen3"], ask([5, 6, 7], 20)
    engine = engine_for(model, graphs=True)
    sequence = engine.core.add(request)
    for _ in range(9):
        engine.core.advance()
    pools = [weakref.ref(pool) for pair in engine.core.hf.cache.store.layers.values() for pool in pair]
    assert pools and len(engine.core.hf.runner.graphs)
    engine.core.sleep()
    gc.collect()
    assert not any(pool() is not None for pool in pools) and not len(engine.core.hf.runner.graphs)
    while sequence.mode is not Mode.DONE:
        engine.core.advance()
    assert_same_episode(sequence.episode(), together(model, [request])[0])


def test_a_page_that_held_nan_does_no_harm_to_its_next_owner(models):
    model, request = models["qwen3"], ask([5, 6, 7], 20)
    engine = engine_for(model, cache_tokens=64)
    (expected,) = generate(engine, [request])
    engine.core.reset_cache()
    with torch.inference_mode():
        for keys, values in engine.core.hf.cache.store.layers.values():
            keys.fill_(torch.nan), values.fill_(torch.nan)
    assert_same_episode(generate(engine, [request])[0], expected, tolerance=0)
