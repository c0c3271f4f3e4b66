import gc
import random
import weakref
from dataclasses import replace

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from hybridlink.config.generation import EngineSettings, Rules, Sampling
from hybridlink.episode import Prompt, Thought
from hybridlink.errors import InputError
from rollout.engine.pages import PAGE_SIZE
from rollout.engine.sequence import Mode, Request
from rollout.envs.loop import AgentLoop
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
    """A new turn after any part of an episode; sometimes with one latent vector changed, which no id shows."""
    history = episode.segments[: rng.randint(1, len(episode.segments))]
    spans = [index for index, part in enumerate(history) if isinstance(part, Thought) and part.steps]
    if spans and rng.random() < 0.5:
        index = rng.choice(spans)
        latents = history[index].latents.clone()
        latents[rng.randrange(len(latents))] *= -1
        history[index] = replace(history[index], latents=latents)
    return ask(words(rng, rng.randint(1, 4)), rng.randint(1, 20), seed, history)


@settings(max_examples=12, phases=[Phase.generate])  # a seed does not shrink
@given(st.integers(0, 1 << 30), st.sampled_from(["qwen3", "gemma2"]), st.booleans())
def test_paged_equals_uncached_under_eviction_and_forking(models, seed, family, static_buffers):
    rng, model = random.Random(seed), models[family]
    sizes = {"cache_tokens": rng.randint(110, 200), "max_batch": rng.randint(2, 6), "prefill_chunk": rng.randint(3, 50)}
    engine = AgentLoop(model, settings=EngineSettings(**sizes, compile=False))
    if static_buffers:
        engine.hf.runner.use_graphs()
    system, sequences = words(rng, rng.randint(0, 40)), []
    while len(sequences) < 14 or any(sequence.mode is not Mode.DONE for sequence in sequences):
        if len(sequences) < 14 and rng.random() < 0.5:
            parents = [one.episode() for one in sequences if len(one.ids) < 80]
            fresh = ask(system + words(rng, rng.randint(1, 20)), rng.randint(5, 40), len(sequences))
            request = fork(rng, rng.choice(parents), len(sequences)) if parents and rng.random() < 0.6 else fresh
            sequences.append(engine.submit(request, keep=rng.random() < 0.3))
        if rng.random() < 0.01:
            engine.reset_cache()
        engine.step()
    for sequence in sequences:
        assert_equals_uncached(model, sequence.episode())
        engine.drop(sequence)
    assert engine.hf.cache.pool.available == engine.hf.cache.pool.count


def test_80_000_tokens_hold_one_sequence_of_16_000_beside_63_of_1_000(tmp_path):
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
    model, rng = restless(make_model(tmp_path, max_position_embeddings=16_384, **sizes)), random.Random(0)
    engine = AgentLoop(model, settings=EngineSettings(cache_tokens=80_000, prefill_chunk=80_000))
    sequences = [engine.submit(ask(words(rng, length - 3), 4)) for length in [16_000, *[1000] * 63]]
    for _ in range(3):
        engine.step()
        assert len(engine.cached) == 64
    engine.step()
    assert [(one.end, len(one.ids) - 1) for one in sequences] == [("budget", 16_000), *[("budget", 1000)] * 63]
    assert (engine.batches_computed, engine.hf.scheduler.evictions) == (4, 0)
    assert all(len(pool) * PAGE_SIZE == 80_000 + PAGE_SIZE for pool in engine.hf.cache.store.layers[0])


@pytest.mark.parametrize("family", ["llama", "bloom"])
def test_a_prefix_is_shared_through_latent_positions(tmp_path, family):
    model = restless(make_model(tmp_path, family=family))
    history = AgentLoop(model).generate([ask([7, 8, 9], 70)])[0]
    assert history.latent_steps > 10
    copies = [
        [replace(one, latents=one.latents.clone()) if getattr(one, "steps", 0) else one for one in history.segments]
    ]
    engine = AgentLoop(model)
    episodes = engine.generate(ask([seed + 10], 5, seed, [history.segments, *copies][seed % 2]) for seed in range(4))
    assert engine.positions_computed == history.length + 4 * 5
    for episode in episodes:
        assert_equals_uncached(model, episode)


def test_a_finished_sequences_pages_serve_a_later_one(models):
    engine, request = AgentLoop(models["qwen3"]), ask(words(random.Random(0), 50), 1)
    first, second = engine.generate([request]), engine.generate([request])
    assert engine.positions_computed == 51
    assert_same_episode(*first, *second)


@pytest.mark.parametrize("family", ["llama", "bloom"])
def test_what_cannot_fit_fails_alone_and_names_the_option(tmp_path, family):
    model = restless(make_model(tmp_path, family=family))
    engine = AgentLoop(model, settings=EngineSettings(cache_tokens=40))
    requests = [ask([5] * 50, 3), ask([6] * 30, 30), ask([7] * 30, 11), ask([8] * 9, 9)]
    done = {}
    with pytest.raises(InputError, match=r"KV cache holds 40; raise engine\.cache_tokens"):
        for index, episode in engine.run(requests):
            done[index] = episode
    assert sorted(done) == [2, 3] and not engine.cached
    for index, episode in done.items():
        assert_same_episode(episode, AgentLoop(model).generate([requests[index]])[0])


def test_a_cache_that_the_device_cannot_hold_names_the_option(models):
    with pytest.raises(InputError, match=r"lower engine\.cache_tokens"):
        AgentLoop(models["qwen3"], settings=EngineSettings(cache_tokens=10**15)).generate([ask([5], 1)])


def test_sleep_frees_the_cache_and_the_graphs_and_running_sequences_go_on(models):
    model, request = models["qwen3"], ask([5, 6, 7], 20)
    engine = AgentLoop(model, settings=EngineSettings(compile=False))
    engine.hf.runner.use_graphs()
    sequence = engine.submit(request)
    for _ in range(9):
        engine.step()
    pools = [weakref.ref(pool) for pair in engine.hf.cache.store.layers.values() for pool in pair]
    assert pools and len(engine.hf.runner.graphs)
    engine.sleep()
    gc.collect()
    assert not any(pool() is not None for pool in pools) and not len(engine.hf.runner.graphs)
    while sequence.mode is not Mode.DONE:
        engine.step()
    assert_same_episode(sequence.episode(), AgentLoop(model).generate([request])[0])


def test_a_page_that_held_nan_does_no_harm_to_its_next_owner(models):
    model, request = models["qwen3"], ask([5, 6, 7], 20)
    engine = AgentLoop(model, settings=EngineSettings(cache_tokens=64))
    (expected,) = engine.generate([request])
    engine.reset_cache()
    with torch.inference_mode():
        for keys, values in engine.hf.cache.store.layers.values():
            keys.fill_(torch.nan), values.fill_(torch.nan)
    assert_same_episode(engine.generate([request])[0], expected, tolerance=0)
