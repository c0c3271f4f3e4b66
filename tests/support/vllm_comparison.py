"""This script fails unless a vLLM back end gives `hf`'s episodes, before and after all weights are replaced.

It takes a checkpoint that knows the eight episodes, the back end's name, and the number of tensor-parallel ranks.
"""

import dataclasses
import sys
from pathlib import Path

import psutil
import torch

from benchmarks.gpu_check.generation import replace_weights
from hybridlink.config.backend import VllmSettings
from hybridlink.config.generation import EngineSettings, Rules, Sampling
from hybridlink.episode import Observation, Thought
from hybridlink.model.checkpoint import load_model
from hybridlink.model.weights import plain_parameters
from rollout.backends.load import load_backend
from rollout.engine.sequence import Mode
from rollout.episode import generate, make_request
from rollout.loading import make_engine
from tests.support.tiny import EIGHT, Adder, assert_same_episode

RULES, WARM = Rules(budget=50, max_context=256, draft="none"), Sampling(temperature=0.6)


def ask(model, question=EIGHT[0]["question"], sampling=None, seed=0, **rules):
    return make_request(model, question, Rules(**dict(RULES) | rules), sampling or Sampling(), seed)


def advance_until(engine, condition):
    while not condition():
        engine.core.advance()


def think_while_vllm_stands_still(engine):
    """vLLM's worker processes are stopped in the middle of a pass, and the HF model still goes on with a span."""
    thinker = engine.core.add(ask(engine.model, budget=30, span={"min_steps": 20}))
    writer = engine.core.add(ask(engine.model, budget=20, text_only=True))
    advance_until(engine, lambda: thinker.mode is Mode.LATENT)
    processes, written = psutil.Process().children(), len(writer.ids)
    for process in processes:
        process.suspend()
    try:
        advance_until(engine, lambda: len(thinker.latents) >= 15)
        assert writer.mode is Mode.TEXT and len(writer.ids) <= written + 1
    finally:
        for process in processes:
            process.resume()
    advance_until(engine, lambda: thinker.end and writer.end)
    return [thinker.episode(), writer.episode()]


@torch.no_grad()
def logprob_gap(model, episodes, temperature=1):
    """Return the largest difference between the recorded log-probs and those that training computes."""
    recorded = torch.tensor([logprob for episode in episodes for logprob in episode.logprobs])
    return float((model.replay(model.lay_out(episodes), temperature).cpu() - recorded).abs().max())


def main(folder, backend, ranks):
    settings = EngineSettings(cache_tokens=2048, max_batch=8)
    vllm_settings = VllmSettings(tensor_parallel=ranks, gpu_memory_utilization=0.4)
    model, vllm = load_backend(folder, backend, vllm_settings, settings, 256, sleeps=True)
    reference = load_model(folder).requires_grad_(False)
    ours, theirs = make_engine(model, settings, vllm), make_engine(reference, settings)
    print(vllm.describe())
    exact = reference.head.weight.dtype == torch.float32
    tolerance = 1e-3 if exact else 0.1
    known = [ask(model, row["question"]) for row in EIGHT[:3]]
    long = ask(model, "x y " * 22 + EIGHT[0]["question"])  # A block of vLLM's prefix cache then holds latent vectors.
    others = [long, *(ask(model, confidence=confidence) for confidence in (0, 1) if reference.lookahead)]
    sampled = [dataclasses.replace(request, sampling=WARM, seed=seed) for seed, request in enumerate([long, known[1]])]

    def compare(same):
        """The first `same` episodes must equal `hf`'s. In bf16, rounding decides between close tokens in the rest."""
        episodes, expected = (generate(engine, known + others + sampled, [Adder()]) for engine in (ours, theirs))
        for pair in zip(episodes[:same], expected[:same], strict=True):
            assert_same_episode(*pair, tolerance)
        greedy, warm = episodes[: -len(sampled)], episodes[-len(sampled) :]
        assert max(logprob_gap(reference, greedy), logprob_gap(reference, warm, WARM.temperature)) < tolerance
        assert any(episode.latent_steps for episode in episodes)
        return greedy

    before = compare(None if exact else len(known))
    kinds = [kind for kind in map(type, before[0].segments) if kind in (Thought, Observation)]
    assert kinds == [Thought, Observation, Thought] and (backend == "vllm_native" or vllm.cached_positions > 0)
    assert not reference.lookahead or any(episode.merged_tokens > episode.latent_steps for episode in before)
    if backend == "vllm" and ranks > 1:
        assert logprob_gap(reference, think_while_vllm_stands_still(ours)) < tolerance

    torch.manual_seed(0)
    weights = {name: old * (1 + 0.15 * torch.randn_like(old)) for name, old in plain_parameters(reference).items()}
    interrupted = []
    for engine in (ours, theirs):  # The weights change in the middle of a span, which then goes on under the new ones.
        sequence = engine.core.add(ask(model, budget=16, confidence=1 if reference.lookahead else None))
        advance_until(engine, lambda: len(sequence.latents) >= 2)  # noqa: B023
        replace_weights(engine, weights)
        advance_until(engine, lambda: sequence.end)  # noqa: B023
        interrupted.append(sequence.episode())
    if exact:
        assert_same_episode(*interrupted, tolerance)
        assert logprob_gap(reference, before) > 10 * tolerance  # Stale weights would have been noticed.
    compare(None if exact else 0)
    print("compared")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]))
