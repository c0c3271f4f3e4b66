"""This script runs `vllm_native` under every rule and setting, and short of memory.

It takes a checkpoint and its export. vLLM loads the export, and `hf` and plain transformers the checkpoint.
"""

import dataclasses
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from hybridlink.config.backend import VllmSettings
from hybridlink.config.generation import EngineSettings, Rules, Sampling
from hybridlink.episode import Thought
from hybridlink.errors import InputError, RunStopped
from hybridlink.model.checkpoint import load_model
from hybridlink.model.reading import ThoughtReader
from rollout.agent import Agent
from rollout.backends.vllm.step import DeviceStep
from rollout.backends.vllm_native.backend import NativeVllm
from rollout.envs.base import ToolEnvironment
from rollout.episode import generate, make_request, run_turn
from rollout.loading import make_engine
from tests.support.plain import assert_follows_transformers
from tests.support.tiny import EIGHT, Adder, assert_same_episode

GREEDY, HOT = Sampling(), Sampling(temperature=2.5, top_k=20, top_p=0.98, repetition_penalty=1.1)
EXTREME = Sampling(temperature=1e-300, top_k=10**30, top_p=1e-300, repetition_penalty=1e300)


def run(engine, requests):
    return generate(engine, requests, [Adder()])


def requests(model):
    """These have spans longer than a cache block, each exit rule, notices, sampling and rewritten thoughts."""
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
    *episodes, extreme = run(ours, [*asked, dataclasses.replace(asked[0], sampling=EXTREME, seed=-(10**30))])
    assert extreme.end and native.preemptions
    for request, episode, expected in zip(asked, episodes, run(theirs, asked), strict=True):
        assert_same_episode(episode, expected, 1e-3)
        if not request.rewrite:
            assert_follows_transformers(plain, model.link, model.renderer, episode, request.sampling)
    assert any(thought.logprobs for episode in episodes for thought in episode.of_type(Thought))
    assert episodes[0].output != episodes[1].output

    # A sample depends neither on its batch, nor on preemptions, nor on the vectors that are dropped.
    held, native.spare_latents = len(native.latent_ids), 0
    for pair in zip(run(ours, asked[1:4:2]), episodes[1:4:2], strict=True):
        assert_same_episode(*pair, 1e-3)
    assert len(native.latent_ids) < held
    native.spare_latents = 1 << 15
    return episodes[0]


def check_logit_processors(ours, theirs):
    """Masks that depend on the last token, penalties and top log-probs work beside plain rows, and fail alone."""
    size = ours.model.renderer.size

    def after_the_last(sequence):
        allowed = (torch.arange(size) + sequence.ids[-1]) % 3 == 0
        return None if len(sequence.open_ids) % 4 == 3 else allowed.index_fill(0, torch.tensor(anchors), True)

    def nothing_at_the_third(sequence):
        return torch.full((size,), len(sequence.open_ids) < 2)

    async def turn(engine, request):
        sequence = engine.add(request, ["python"])
        try:
            return await run_turn(engine, ToolEnvironment([Adder()]), sequence), sequence.top_logprobs
        except InputError as error:
            return str(error)

    anchors, plain = ours.model.renderer.anchors, dataclasses.replace(requests(ours.model)[0], rules=Rules(budget=24))
    changes = [
        {},
        {"allowed_tokens": after_the_last, "top_logprobs": 3, "sampling": HOT},
        {"frequency_penalty": 2, "presence_penalty": 1.5, "top_logprobs": 9},
        {"allowed_tokens": nothing_at_the_third},
    ]
    asked = [dataclasses.replace(plain, **change) for change in changes]
    found, expected = (engine.gather(turn(engine, request) for request in asked) for engine in (ours, theirs))
    assert "allows no token" in found.pop() == expected.pop()
    assert found[1][0].output != found[0][0].output and [len(tops[0]) for _, tops in found[1:]] == [3, 9]
    for (episode, tops), (expected_episode, expected_tops) in zip(found, expected, strict=True):
        assert_same_episode(episode, expected_episode, 1e-3)
        assert tops == [pytest.approx(top, abs=1e-3) for top in expected_tops]


def check_conversation(native, ours, theirs):
    """The device predicts the rules, so a request lasts until a tool call. A later turn finds the earlier one."""
    native.reset_cache()
    chats, made = (
        [Agent(engine, ToolEnvironment([Adder()])).chat(rules=Rules(budget=60)) for engine in (ours, theirs)],
        native.requests_made,
    )
    first = [chat.send(EIGHT[0]["question"]) for chat in chats]
    assert_same_episode(*first, 1e-3)
    assert len([*first[0].of_type(Thought)]) == 2 and native.requests_made - made == 2
    cached = native.cached_positions
    assert_same_episode(*(chat.send(EIGHT[1]["question"]) for chat in chats), 1e-3)
    assert native.cached_positions - cached >= 64


def check_failures(native, ours, expected, folder):
    short = dataclasses.replace(requests(ours.model)[0], rules=Rules(budget=8))
    too_long = ours.core.add(make_request(ours.model, "x y " * 70, Rules(), GREEDY, 0))
    assert run(ours, [short])[0].end == "budget"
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
        run(ours, [short])
    set_link(sound)
    assert run(ours, [short])[0].segments[1].ids == expected.segments[1].ids


def check_refusal(start):
    """A fault that raises nothing, and only loses the latent vectors on the device, stops vLLM from starting."""
    sound = DeviceStep.__call__

    def faulty(step, *arguments):
        result = sound(step, *arguments)
        step.latents.zero_()
        return result

    with pytest.MonkeyPatch.context() as patch, pytest.raises(RunStopped, match=r"start-up.*off that from a prefill"):
        patch.setattr(DeviceStep, "__call__", faulty)
        start()


def main(folder, export):
    settings = EngineSettings(cache_tokens=224, prefill_chunk=24, max_batch=8)
    check_refusal(lambda: NativeVllm(export, VllmSettings(), settings, None))
    native = NativeVllm(export, VllmSettings(), settings, None)
    from vllm import envs

    print(native.describe())
    assert not envs.VLLM_USE_FLASHINFER_SAMPLER
    assert native.capacity == 224 < native.context  # The model's whole context does not fit.
    ours, theirs = make_engine(native.model, settings, native), make_engine(load_model(folder))
    assert len([*ours.model.parameters()]) == 1 + len([*theirs.model.link.parameters()])  # The head's is empty.
    episode = check_episodes(native, ours, theirs, folder)
    check_logit_processors(ours, theirs)
    check_conversation(native, ours, theirs)
    latents = next(episode.of_type(Thought)).latents
    first, second = ([step.ids for step in ThoughtReader(engine.model).read(latents)] for engine in (ours, theirs))
    assert first == second
    check_failures(native, ours, episode, folder)
    print("compared")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
