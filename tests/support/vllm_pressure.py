"""Run by test_vllm.py with a checkpoint: the native back end, short of memory, must give the HF engine's episodes."""

import dataclasses
import sys
from pathlib import Path

import pytest

from hybridlink.config.backend import VllmSettings
from hybridlink.config.generation import EngineSettings, Rules, Sampling
from hybridlink.episode import Thought
from hybridlink.errors import RunStopped
from hybridlink.model.checkpoint import load_model
from hybridlink.model.reading import ThoughtReader
from rollout.agent import Agent, make_request
from rollout.backends.vllm_native.backend import NativeVllm
from rollout.envs.loop import AgentLoop
from tests.support.tiny import EIGHT, Adder, assert_same_episode


def requests(model):
    """Spans longer than a cache block, under each exit rule, with notices, sampling and rewritten thoughts."""
    kinds = [
        {},
        {"span": {"min_steps": 40, "max_steps": 40}},
        {"span": {"min_steps": 35, "max_steps": 45, "exit_rule": "cosine"}},
        {"span": {"exit_rule": "sampled"}, "max_tool_calls": 0, "at_tool_cap": "notice"},
    ]
    made = [
        make_request(model, row["question"], Rules(budget=120, max_context=256, loop_window=0, **kind), sampling, seed)
        for seed, row in enumerate(EIGHT[:3])
        for kind in kinds
        for sampling in (Sampling(), Sampling(temperature=1.3, top_k=20, repetition_penalty=1.1))
    ]
    return [*made, dataclasses.replace(made[2], rewrite=lambda agent, latents: latents.flip(0)[:33])]


def main(folder):
    settings = EngineSettings(cache_tokens=256, prefill_chunk=8, max_batch=8)
    native = NativeVllm(folder, VllmSettings(), settings, None)
    ours, theirs = AgentLoop(native.model, [Adder()], settings, native), AgentLoop(load_model(folder), [Adder()])
    assert sum(one.numel() for one in ours.model.parameters()) == sum(p.numel() for p in theirs.model.link.parameters())

    scheduler, step, preempted = native._engine.engine_core.engine_core.scheduler, native.step, set()

    def watched(ready):
        step(ready)
        for request in scheduler.requests.values():
            if request.num_preemptions and max(request.all_token_ids) >= native.model.config.vocab_size:
                preempted.add(request.request_id)

    native.step = watched
    expected = theirs.generate(requests(theirs.model))
    ids_given = []
    for native.spare_ids in (1 << 15, 0):
        for pair in zip(ours.generate(requests(ours.model)), expected, strict=True):
            assert_same_episode(*pair, 1e-3)
        ids_given.append(len(native._latent_ids))
    assert preempted, "no request with latent positions was preempted"
    assert ids_given[1] < ids_given[0] / 2 and not scheduler.requests

    chats = [Agent(engine).chat(rules=Rules(budget=60)) for engine in (ours, theirs)]
    for row in EIGHT[:2]:
        assert_same_episode(*(chat.send(row["question"]) for chat in chats), 1e-3)
    latents = next(expected[0].of_type(Thought)).latents
    first, second = ([one.ids for one in ThoughtReader(engine.model).read(latents)] for engine in (ours, theirs))
    assert first == second

    weight = ours.model.link.post_ln.weight
    sound = weight.clone()
    weight.fill_(float("nan"))
    with pytest.raises(RunStopped, match="not finite"):
        ours.generate(requests(ours.model)[:2])
    weight.copy_(sound)
    assert_same_episode(ours.generate(requests(ours.model)[:1])[0], expected[0], 1e-3)
    print("compared")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
