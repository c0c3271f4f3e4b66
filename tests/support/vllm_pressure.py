"""Run by test_vllm.py with a checkpoint: the native back end under every rule and setting, and short of memory."""

import dataclasses
import os
import sys
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM

from hybridlink.config.backend import VllmSettings
from hybridlink.config.generation import EngineSettings, Rules, Sampling
from hybridlink.episode import Thought
from hybridlink.errors import InputError, RunStopped
from hybridlink.model.checkpoint import load_model
from hybridlink.model.reading import ThoughtReader
from rollout.agent import Agent, make_request
from rollout.backends.vllm.step import DeviceStep
from rollout.backends.vllm_native.backend import NativeVllm
from rollout.envs.loop import AgentLoop
from tests.support.plain import assert_follows_transformers
from tests.support.tiny import EIGHT, Adder, assert_same_episode

GREEDY, HOT = Sampling(), Sampling(temperature=2.5, top_k=20, top_p=0.98, repetition_penalty=1.1)
EXTREME = Sampling(temperature=1e-300, top_k=10**30, top_p=1e-300, repetition_penalty=1e300)


def requests(model):
    """Spans longer than a cache block, under each exit rule, with notices, sampling and rewritten thoughts."""
    kinds = [
        {},
        {"span": {"min_steps": 35, "max_steps": 35}},
        {"span": {"min_steps": 1, "max_steps": 12, "exit_rule": "cosine"}},
        {"span": {"exit_rule": "sampled"}, "max_tool_calls": 0, "at_tool_cap": "notice"},
    ]
    made = [
        make_request(model, row["question"], Rules(budget=60, max_context=256, loop_window=0, **kind), sampling, seed)
        for seed, (row, kind) in enumerate(zip(EIGHT, kinds, strict=False))
        for sampling in (GREEDY, HOT)
    ]
    return [*made, dataclasses.replace(made[2], rewrite=lambda agent, latents: latents.flip(0)[:33])]


def check_episodes(native, ours, theirs, folder):
    plain, model, asked = AutoModelForCausalLM.from_pretrained(folder), theirs.model, requests(theirs.model)
    *episodes, extreme = ours.generate([*asked, dataclasses.replace(asked[0], sampling=EXTREME, seed=-(10**30))])
    assert extreme.end and native.preemptions
    for request, episode, expected in zip(asked, episodes, theirs.generate(asked), strict=True):
        if request.sampling == GREEDY:
            assert_same_episode(episode, expected, 1e-3)
        if not request.rewrite:
            assert_follows_transformers(plain, model.link, model.renderer, episode, request.sampling)
    assert any(thought.logprobs for episode in episodes for thought in episode.of_type(Thought))
    assert episodes[0].output != episodes[1].output

    # A sample depends neither on its batch, nor on preemptions, nor on the vectors that are dropped.
    held, native.spare_latents = len(native.latent_ids), 0
    for pair in zip(ours.generate(asked[1:4:2]), episodes[1:4:2], strict=True):
        assert_same_episode(*pair, 1e-3)
    assert len(native.latent_ids) < held
    native.spare_latents = 1 << 15
    return episodes[0]


def check_conversation(native, ours, theirs):
    """The device foresees the rules, so a request lasts until a tool call. A later turn finds the earlier one."""
    native.reset_cache()
    chats, made = [Agent(engine).chat(rules=Rules(budget=60)) for engine in (ours, theirs)], native.requests_made
    first = [chat.send(EIGHT[0]["question"]) for chat in chats]
    assert_same_episode(*first, 1e-3)
    assert len([*first[0].of_type(Thought)]) == 2 and native.requests_made - made == 2
    cached = native.cached_positions
    assert_same_episode(*(chat.send(EIGHT[1]["question"]) for chat in chats), 1e-3)
    assert native.cached_positions - cached >= 64


def check_failures(native, ours, expected, folder):
    short = dataclasses.replace(requests(ours.model)[0], rules=Rules(budget=8))
    too_long = ours.submit(make_request(ours.model, "x y " * 70, Rules(), GREEDY, 0))
    assert ours.generate([short])[0].end == "budget"
    with pytest.raises(InputError, match=r"engine\.cache_tokens"):
        too_long.episode()

    def set_link(weight):
        native.start_sync(wake=False)
        native.load(dict(AutoModelForCausalLM.from_pretrained(folder).named_parameters()))
        ours.model.link.post_ln.weight.copy_(weight)
        native.finish_sync()

    sound = ours.model.link.post_ln.weight.clone()
    set_link(sound * float("nan"))
    with pytest.raises(RunStopped, match="not finite"):
        ours.generate([short])
    set_link(sound)
    assert ours.generate([short])[0].segments[1].ids == expected.segments[1].ids


def lose_latents_on_the_device():
    """A fault that raises nothing. Only V2 takes a pass's vectors from there."""
    sound = DeviceStep.__call__

    def faulty(step, *arguments):
        result = sound(step, *arguments)
        step.latents.zero_()
        return result

    DeviceStep.__call__ = faulty


def main(folder):
    if os.environ.get("LOSE_LATENTS"):
        lose_latents_on_the_device()
    settings = EngineSettings(cache_tokens=224, prefill_chunk=24, max_batch=8)
    native = NativeVllm(folder, VllmSettings(), settings, None)
    from vllm import envs

    print(native.describe())
    assert not envs.VLLM_USE_FLASHINFER_SAMPLER
    assert native.capacity == 224 < native.context  # the model's whole context does not fit
    ours, theirs = AgentLoop(native.model, [Adder()], settings, native), AgentLoop(load_model(folder), [Adder()])
    assert sum(one.numel() for one in ours.model.parameters()) == sum(p.numel() for p in theirs.model.link.parameters())
    episode = check_episodes(native, ours, theirs, folder)
    check_conversation(native, ours, theirs)
    latents = next(episode.of_type(Thought)).latents
    first, second = ([one.ids for one in ThoughtReader(engine.model).read(latents)] for engine in (ours, theirs))
    assert first == second
    check_failures(native, ours, episode, folder)
    print("compared")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
