"""Generation on recurrent and LongRoPE models, against plain transformers."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from hybridlink.config.generation import EngineSettings, Rules, Sampling, Span
from hybridlink.errors import InputError
from hybridlink.model.checkpoint import load_model
from hybridlink.model.export import export_model
from rollout.agent import Agent
from rollout.episode import generate, make_request
from rollout.loading import make_engine
from tests.support.architectures import ARCHITECTURES, SHORT_CONTEXT, make_architecture
from tests.support.server import cached, scripted
from tests.support.tiny import Adder, assert_same_episode, make_lookahead_model, restless, save

FAMILIES = ["qwen3_5_text", "qwen3_next", "lfm2", "granitemoehybrid", "mamba2", "phi3"]
QUESTIONS = ["What is it?", "What is the sum of 12 and 34, then? " * 3, "Add", "What is it?", "What is the sum of 12?"]
THINKING = Rules(budget=36, span={"min_steps": 2, "max_steps": 5})


def requests_for(model, rules=THINKING, temperature=1):
    sampling = Sampling(temperature=temperature)
    return [make_request(model, question, rules, sampling, seed) for seed, question in enumerate(QUESTIONS)]


def assert_replays(model, episode):
    with torch.no_grad():
        replayed = model.replay(model.lay_out([episode]), 1.0)
    torch.testing.assert_close(replayed, torch.tensor(episode.logprobs), atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", FAMILIES)
def test_greedy_text_in_a_batch_is_what_transformers_gives_for_each_prompt_alone(tmp_path, family):
    model = load_model(make_architecture(tmp_path, family), "cpu")
    stock = AutoModelForCausalLM.from_pretrained(tmp_path)
    requests = requests_for(model, Rules(budget=10, text_only=True), temperature=0)
    engine = make_engine(model)
    for request, episode in zip(requests, generate(engine, requests), strict=True):
        prompt, written = torch.tensor([request.prompt.ids]), episode.segments[-1].ids
        expected = stock.generate(prompt, do_sample=False, use_cache=False, max_new_tokens=len(written))
        assert [*written] == expected[0, prompt.size(1) :].tolist()
    assert engine.core.batches_computed <= 13


@pytest.mark.parametrize("family", ["qwen3_5_text", "lfm2", "mamba2", "phi3"])
def test_chunked_prefill_and_eviction_change_no_episode_and_the_learner_replays_it(tmp_path, family):
    model = restless(load_model(make_architecture(tmp_path, family), "cpu", new_link=True))
    requests = requests_for(model)
    roomy = generate(make_engine(model), requests)
    engine = make_engine(model, EngineSettings(prefill_chunk=7, cache_tokens=160))
    for episode, expected in zip(generate(engine, requests), roomy, strict=True):
        assert_same_episode(episode, expected)
        assert_replays(model, episode)
    assert engine.core.hf.scheduler.evictions and sum(episode.latent_steps for episode in roomy) > 4
    assert any(len(episode.segments[0].ids) < SHORT_CONTEXT < episode.length for episode in roomy)


@pytest.mark.parametrize("max_sequences", [1, 8])
def test_a_new_turn_goes_on_from_its_state_unless_that_had_to_make_room(tmp_path, max_sequences):
    model = restless(load_model(make_architecture(tmp_path, "qwen3_5_text"), "cpu", new_link=True))
    engine = make_engine(model)
    engine.core.hf.cache.max_sequences = max_sequences
    agent = Agent(engine)
    conversation = agent.chat(rules=THINKING, sampling=Sampling(temperature=1))
    first = conversation.send("What is it?")
    agent.run("Add", rules=THINKING)
    before = engine.core.positions_computed
    second = conversation.send("Why?")
    assert_replays(model, second)
    assert (engine.core.positions_computed - before <= second.length - first.length + 1) == (max_sequences > 1)


def test_a_recurrent_model_merges_thoughts_and_refuses_drafts_by_name(tmp_path):
    model = restless(make_lookahead_model(tmp_path, family="qwen3_5_text", **ARCHITECTURES["qwen3_5_text"]))
    episodes = generate(make_engine(model), requests_for(model))
    assert sum(episode.merged_tokens for episode in episodes) > sum(episode.latent_steps for episode in episodes)
    for episode in episodes:
        assert_replays(model, episode)
    with pytest.raises(InputError, match=r"draft: ngram .* recurrent"):
        generate(make_engine(model), requests_for(model, Rules(draft="ngram")))


def test_the_export_of_a_recurrent_model_thinks_as_the_model_does(tmp_path):
    model = load_model(make_architecture(tmp_path / "base", "qwen3_5_text"), "cpu", new_link=True)
    model.agent_config = model.agent_config.model_copy(update={"span": Span(min_steps=3, max_steps=3)})
    export_model(save(model, tmp_path / "saved"), tmp_path / "out")
    exported, renderer = AutoModelForCausalLM.from_pretrained(tmp_path / "out", trust_remote_code=True), model.renderer
    prompt = torch.tensor([*requests_for(model)[0].prompt.ids, renderer.think, renderer.latent])
    written = exported.generate(prompt[None], do_sample=False, max_new_tokens=10)[0, len(prompt) :]
    with torch.no_grad():
        inputs = model.embed(prompt)
        for _ in range(3):
            inputs = torch.cat([inputs, model.think(model.hidden(inputs, [len(inputs)])[-1:])])
        inputs = torch.cat([inputs, model.embed(written[3:-1])])
        best = model.head.logits(model.hidden(inputs, [len(inputs)]))[len(prompt) + 3 :].argmax(-1)
    assert written[3] == renderer.end_latent and written[4:].tolist() == best.tolist()


def test_the_server_goes_on_from_the_state_after_a_tool_call_and_in_the_next_turn(tmp_path):
    model = load_model(make_architecture(tmp_path, "lfm2"), "cpu", new_link=True)
    with scripted(model, [Adder()]) as server:
        server.say("<python>1+2</python>Three.$", "Yes.$")
        first = server.chat("What is 1 plus 2?")
        second = server.chat("What is 1 plus 2?", first.choices[0].message.content, "Sure?")
        episode = server.engine.sequences[-1].episode()
    assert "<result>3</result>" in episode.segments[2].text and cached(second) > first.usage.prompt_tokens
    assert server.engine.core.positions_computed == episode.length - 1
