"""These parts of the vLLM back ends need no vLLM: the step on the device, latent ids, and sizing."""

import copy
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from hybridlink.config.backend import VllmSettings
from hybridlink.config.generation import Rules, Sampling, Span
from hybridlink.episode import Prompt, Thought
from rollout.backends.vllm.host import advance
from rollout.backends.vllm.latent_ids import LatentIds
from rollout.backends.vllm.launch import Launch, memory_share
from rollout.backends.vllm.protocol import Report, Vocabulary, start_of
from rollout.backends.vllm.step import DeviceStep
from rollout.engine.sequence import Mode, Request, Sequence
from rollout.loading import make_engine
from tests.support.tiny import assert_same_episode, make_lookahead_model, make_model

WIDTH, SPARE, PROMPT = 32, 1100, [5, 6, 7]
GIB = 1 << 30


@pytest.fixture(scope="module", params=[make_model, make_lookahead_model], ids=["paper", "lookahead"])
def model(request, tmp_path_factory):
    """This random model often chooses anchors and stop tokens."""
    model = request.param(tmp_path_factory.mktemp("model"), tied=False).requires_grad_(False)
    model.head.weight[[*model.renderer.anchors]] *= 6
    model.head.weight[[*model.renderer.stop_ids]] *= 3
    if not model.lookahead:
        model.link.post_ln.bias.data = 0.5 * model.embedder.table.weight[model.renderer.end_latent]
    return model


def make_step(model, sequences, anchors=None):
    """The head has spare rows, whose logits are higher than all tokens'."""
    renderer = model.renderer
    vllm_model = SimpleNamespace(
        token_logits=lambda hidden: torch.nn.functional.pad(hidden @ model.head.weight.T, (0, SPARE), value=99),
        embed_input_ids=model.embedder,
        latent_table=SimpleNamespace(first=renderer.size + SPARE),
    )
    vocabulary = Vocabulary(renderer.size, anchors or renderer.anchors, tuple(renderer.stop_ids))
    step = DeviceStep(vllm_model, model.link, vocabulary, len(sequences), model.head.weight[:0])
    for slot, sequence in enumerate(sequences):
        step.add(slot, start_of(sequence))
    return step


def every_kind(model):
    """These requests have each exit rule or confidence, under each kind of rule, sampling and penalty."""
    variants = [{"span": {"exit_rule": rule}} for rule in ("head", "cosine", "sampled")]
    variants = [{"confidence": value} for value in (0, 0.15, 0.3)] if model.lookahead else variants
    warm, size = Sampling(temperature=1), model.renderer.size
    kinds = [
        ({}, {}),
        ({"think_guard": False}, {"sampling": warm}),
        ({"text_only": True}, {"sampling": warm, "top_logprobs": 3}),
        ({}, {"sampling": Sampling(temperature=0.8, top_k=30, top_p=0.9, repetition_penalty=1.3)}),
        ({}, {"frequency_penalty": 0.4, "presence_penalty": 0.3, "top_logprobs": 9}),
        ({}, {"sampling": warm, "allowed_tokens": lambda sequence: (torch.arange(size) + len(sequence.ids)) % 3 > 0}),
        ({}, {"sampling": Sampling(temperature=1e-300, top_k=10**30, top_p=1e-300, repetition_penalty=1e300)}),
    ]
    requests = []
    for variant in variants:
        for rules, options in kinds:
            span = {"min_steps": len(requests) % 3, "max_steps": 4} | variant.get("span", {})
            rules = Rules(**variant | rules | {"span": span}, budget=30, loop_window=0, draft="none")
            prompt = Prompt([*PROMPT, 20 + len(requests)], "", opens_think=True)
            requests.append(Request(prompt, rules, seed=len(requests), **options))
    return requests


@torch.no_grad()
def test_the_step_gives_the_episodes_of_hf_under_every_setting_without_a_new_request(model):
    """The loop stands in for vLLM. Rows come in any order or sit out, and each keeps its first request to the end."""
    engine, requests = make_engine(model).core, every_kind(model)
    sequences = [make_engine(model).core.add(request) for request in requests]
    expected = [engine.add(request) for request in requests]
    while engine.active:
        engine.advance()

    step, latent_ids, everything = make_step(model, sequences), LatentIds(), torch.ones(model.renderer.size, dtype=bool)
    inputs = [model.embed(torch.tensor(sequence.ids)) for sequence in sequences]
    torch.manual_seed(0)
    while live := [slot for slot in torch.randperm(len(sequences)).tolist() if sequences[slot].mode is not Mode.DONE]:
        lengths = [len(inputs[slot]) for slot in live]
        hidden = model.hidden(torch.cat([inputs[slot] for slot in live]), lengths)[torch.tensor(lengths).cumsum(0) - 1]
        slots = np.where(torch.rand(len(live)) < 0.1, step.idle, live)
        for slot in live:
            if hook := requests[slot].allowed_tokens:
                mask = hook(sequences[slot]) if sequences[slot].samples_token else everything
                step.allow([slot], np.packbits(mask.numpy(), bitorder="little")[None])
        ids, latents, logprobs, integers, moved = step(slots, hidden)
        assert moved.tolist() == (slots != step.idle).tolist()
        for row in moved.nonzero()[:, 0].tolist():
            slot, token = live[row], int(ids[row])
            report = Report(latents[row].numpy(), logprobs[row].tolist(), integers[row].tolist())
            goes_on = advance(sequences[slot], len(inputs[slot]), token, report, latent_ids, torch.float32)
            assert goes_on or sequences[slot].mode is Mode.DONE
            fed = step.latents[slot] if token >= model.renderer.size else model.embedder(ids[row])
            inputs[slot] = torch.cat([inputs[slot], fed[None]])

    for sequence, reference in zip(sequences, expected, strict=True):
        assert_same_episode(sequence.episode(), reference.episode(), 1e-3)
        assert sequence.top_logprobs == [pytest.approx(top, abs=1e-3) for top in reference.top_logprobs]
    thoughts = [thought for sequence in sequences for thought in sequence.episode().of_type(Thought)]
    assert {thought.exit for thought in thoughts} == {"anchor", "max_steps", "cut"}
    assert len({size for thought in thoughts for size in thought.chunks}) >= 3 * bool(model.lookahead)


def test_a_model_without_all_anchors_has_none_masked(model):
    renderer, request = model.renderer, Request(Prompt(PROMPT, "", opens_think=True), Rules(text_only=True))
    step = make_step(model, [Sequence(request, renderer, Span(), (), 99)], (renderer.think, renderer.end_think, -1, -1))
    assert step(np.arange(1), 100 * model.head.weight[renderer.think][None])[0].tolist() == [renderer.think]


def test_the_step_reads_nothing_from_the_device(model):
    """A meta tensor has no values, so a read of one, or a shape that depends on one, would raise."""
    sequences, on_meta = [*map(make_engine(model).core.add, every_kind(model))], copy.deepcopy(model).to("meta")
    hidden = torch.empty(len(sequences), model.head.weight.size(1), device="meta")
    assert make_step(on_meta, sequences)(np.arange(len(sequences)), hidden)[0].shape == (len(sequences),)


@pytest.mark.slow
@torch.inference_mode()
def test_a_gpu_compiles_sampling_and_the_link_once_each_for_all_batch_sizes(model):
    graphs, rules = [], Rules(draft="none")

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    engine = make_engine(model).core
    prompt = Prompt(PROMPT, "", opens_think=True)
    sequences = [engine.add(Request(prompt, rules, Sampling(temperature=1), seed)) for seed in range(20)]
    for sequence in sequences[::2]:
        sequence.append_token(model.renderer.latent, 0)
    compiled, eager = make_step(model, sequences), make_step(model, sequences)
    torch.compiler.reset()
    compiled.compile(True)
    with torch.compiler.set_stance(force_backend=backend):
        for rows in (3, 12, 20):
            hidden = torch.randn(rows, model.head.weight.size(1))
            found, expected = (step(np.arange(rows), hidden) for step in (compiled, eager))
            torch.testing.assert_close(found[2:], expected[2:])
            torch.testing.assert_close(compiled.latents[:-1:2], eager.latents[:-1:2])
    assert len(graphs) == 1 + bool(model.lookahead)


def test_a_prompt_sends_only_the_vectors_that_are_new():
    ids, (made, given, later) = LatentIds(), torch.randn(3, WIDTH)
    ids.adopt(made, 900)
    first, unsent = ids.prompt([5, -1, -1], {1: made, 2: given})
    assert first[:2] == [5, 900] and [*unsent] == first[1:]
    second, unsent = ids.prompt([5, -1, -1, -1], {1: made.clone(), 2: given, 3: later})
    assert second[:3] == first and [*unsent] == second[3:] and len({*second}) == 4
    assert ids.retain([made.clone(), later]) == {900, second[3]}
    assert ids.of(given) not in second


def test_eval_and_serve_size_vllm_to_the_card(tmp_path):
    """Qwen3-14B has 27.5 GiB of weights, and needs 6.25 GiB of cache for its whole context."""
    card, weights = 80 * GIB, int(27.5 * GIB)
    assert memory_share(card - GIB, card) == 0.88
    assert memory_share(card // 2, card) == 0.4  # Another program has half the card.
    beside_hf = memory_share(card - GIB - weights, card, weights) * card
    assert weights + 6.25 * GIB + 2 * GIB < beside_hf < card - weights - 12 * GIB
    launch = Launch(tmp_path, VllmSettings(), torch.device("cpu"), torch.bfloat16, None, False)
    assert launch.settings.gpu_memory_utilization is None and launch.arguments()["max_model_len"] == -1
