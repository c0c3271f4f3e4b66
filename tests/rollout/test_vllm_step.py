"""The parts of the vLLM back ends that need no vLLM: the step on the device, latent ids, and sizing."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from hybridlink.config.backend import VllmSettings
from hybridlink.config.generation import Rules, Sampling, Span
from hybridlink.episode import Prompt
from hybridlink.model.link import HybridLink
from rollout.backends.vllm.latent_ids import LatentIds
from rollout.backends.vllm.launch import Launch, memory_share
from rollout.backends.vllm.protocol import Vocabulary, start_of, state_of
from rollout.backends.vllm.sampling import uniform
from rollout.backends.vllm.step import DeviceStep
from rollout.engine.sequence import Mode, Request, Sequence
from tests.support.plain import processed
from tests.support.tiny import make_model

WIDTH, SPARE, PROMPT = 32, 1100, [5, 6, 7]
GIB = 1 << 30


@pytest.fixture(scope="module")
def renderer(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("model")).renderer


def sequence_for(renderer, seed=0, span=None, rules=None, **sampling):
    request = Request(Prompt(PROMPT, "", opens_think=True), rules or Rules(loop_window=0), Sampling(**sampling), seed)
    return Sequence(request, renderer, span or Span(), (), 1000)


def make_step(size, anchors, logits, starts, static=True, device="cpu"):
    """`logits` gives the tokens' logits from hidden states. The spare rows' are higher than all of them."""
    torch.manual_seed(0)
    table, link = torch.randn(size, WIDTH, device=device), HybridLink(WIDTH).to(device).requires_grad_(False)
    model = SimpleNamespace(
        token_logits=lambda hidden: torch.nn.functional.pad(logits(hidden), (0, SPARE), value=99),
        embed_input_ids=lambda ids: table[ids],
        latent_table=SimpleNamespace(first=size + SPARE),
    )
    step = DeviceStep(model, link, Vocabulary(size, anchors), len(starts), table[:0], static)
    for slot, start in enumerate(starts):
        step.add(slot, start, [*PROMPT, size + SPARE])
    return step


def first_tokens(renderer, logits, sequences, anchors=None):
    starts, rows = [*map(start_of, sequences)], len(sequences)
    step = make_step(len(logits), anchors or renderer.anchors, lambda hidden: logits.repeat(len(hidden), 1), starts)
    ids, report, _ = step(np.arange(rows), torch.zeros(rows, WIDTH))
    return ids, report.logprob[:, 0]


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 1},
        {"temperature": 3, "top_k": 4},
        {"temperature": 0.7, "top_p": 0.8},
        {"temperature": 1.2, "top_k": 5, "top_p": 0.9, "repetition_penalty": 1.5},
        {"repetition_penalty": 3},
    ],
)
def test_tokens_are_drawn_as_transformers_would_draw_them(renderer, settings):
    logits = torch.full((1500,), -30.0)  # three blocks
    logits[[5, 6, 20, 511, 512, 700, 1499, renderer.think]] = torch.tensor([3, -0.5, 1, 2.5, 0.3, 2, 1.5, 9])
    bigger = SimpleNamespace(**vars(renderer) | {"size": len(logits)})
    sequences = [sequence_for(bigger, seed, **settings) for seed in range(2000)]
    ids, logprobs = first_tokens(renderer, logits, sequences)
    expected = processed(logits, PROMPT, Sampling(**settings), [renderer.think, renderer.end_latent])
    torch.testing.assert_close(logprobs, expected[ids].float())
    if "temperature" in settings:
        assert (ids.bincount(minlength=len(logits)) / len(ids) - expected.exp()).abs().max() < 0.035
    else:
        assert ids.unique().tolist() == [511]


def test_no_setting_of_one_request_disturbs_another(renderer):
    torch.manual_seed(1)
    logits, plain = torch.randn(renderer.size), [sequence_for(renderer, seed, temperature=1) for seed in range(6)]
    logits[20], logits[5] = 6, 4
    odd = [
        ({"temperature": 1e-300}, 20),
        ({"temperature": 1e300, "top_k": 1}, 20),
        ({"temperature": 1, "top_p": 1e-300, "top_k": 10**30}, 20),
        ({"temperature": 1e-300, "repetition_penalty": 1e-300}, 5),
        ({"repetition_penalty": 1e300}, 20),
    ]
    beside = [sequence_for(renderer, -(10**30), Span(max_steps=10**30), **settings) for settings, _ in odd]
    (ids, logprobs), (alone, alone_logprobs) = (
        first_tokens(renderer, logits, rows) for rows in (plain + beside, plain)
    )
    assert ids.tolist() == alone.tolist() + [token for _, token in odd] and logprobs.isfinite().all()
    torch.testing.assert_close(logprobs[:6], alone_logprobs)


def test_a_model_without_all_anchors_has_none_masked(renderer):
    logits = torch.zeros(renderer.size).index_fill(0, torch.tensor(renderer.think), 1)
    ids, _ = first_tokens(renderer, logits, [sequence_for(renderer)], (renderer.think, renderer.end_think, -1, -1))
    assert ids.tolist() == [renderer.think]


def test_the_random_numbers_are_splitmix64s():
    reference = [6457827717110365317, 3203168211198807973, 9817491932198370423]  # its first outputs for this seed
    drawn = uniform(torch.tensor([1234567]), torch.tensor([0]), 4)[0, 1:]
    assert drawn.tolist() == pytest.approx([bits / 2**64 for bits in reference], abs=1e-12)


def every_kind(renderer):
    spans = [
        Span(exit_rule=rule, min_steps=least, max_steps=4) for rule in ("head", "cosine", "sampled") for least in (0, 2)
    ]
    rules = [Rules(loop_window=0, **changes) for changes in ({}, {"think_guard": False}, {"text_only": True})]
    settings = {"temperature": 1, "top_k": 30, "repetition_penalty": 1.01}
    return [sequence_for(renderer, seed, span, one, **settings) for seed, span in enumerate(spans) for one in rules]


def test_the_device_foresees_the_rules_whether_or_not_its_shapes_are_static(renderer):
    torch.manual_seed(0)
    head, bias, sequences = torch.randn(WIDTH, renderer.size) / 4, torch.zeros(renderer.size), every_kind(renderer)
    bias[list(renderer.anchors)], bias[list(renderer.stop_ids)] = 5, -99
    starts = [*map(start_of, sequences)]
    steps = [
        make_step(renderer.size, renderer.anchors, lambda hidden: hidden @ head + bias, starts, static)
        for static in (True, False)
    ]
    positions, latent_ids = [len(PROMPT)] * len(sequences), []
    for _ in range(80):
        slots = np.where(torch.rand(len(sequences)) < 0.2, len(sequences), torch.randperm(len(sequences)))
        hidden, live = torch.randn(len(slots), WIDTH), np.flatnonzero(slots < len(sequences))
        (ids, report, moved), (other_ids, *_) = (step(slots, hidden) for step in steps)
        assert ids[live].tolist() == other_ids[live].tolist() and moved.nonzero()[:, 0].tolist() == live.tolist()
        for row, slot in zip(live, slots[live], strict=True):
            sequence, token = sequences[slot], ids[row].item()
            positions[slot] += 1
            if positions[slot] == len(sequence.ids):
                assert token == sequence.ids[-1] == renderer.end_latent
                continue
            assert report.assumed[row] == state_of(sequence)
            if sequence.mode is Mode.TEXT:
                sequence.append_token(token, 0)
            elif token == renderer.end_latent:
                assert sequence.may_exit
                sequence.exit_span()
            else:
                latent_ids.append(token)
                sequence.think(report.latent[row].view(torch.float32))
                torch.testing.assert_close(steps[0].latents[slot], steps[0].link(hidden[row]))
    exits = {getattr(segment, "exit", None) for sequence in sequences for segment in sequence.segments}
    assert exits == {None, "anchor", "max_steps"}
    assert latent_ids == [*range(renderer.size + SPARE, renderer.size + SPARE + len(latent_ids))]


def test_the_static_step_reads_nothing_from_the_device(renderer):
    """A meta tensor has no values, so a read of one, or a shape that depends on one, would raise."""
    starts, head = [*map(start_of, every_kind(renderer))], torch.empty(WIDTH, renderer.size, device="meta")
    slots, hidden = np.arange(len(starts)), torch.empty(len(starts), WIDTH, device="meta")
    static, other = (
        make_step(renderer.size, renderer.anchors, lambda states: states @ head, starts, static, "meta")
        for static in (True, False)
    )
    assert static(slots, hidden)[0].shape == (len(starts),)
    with pytest.raises((NotImplementedError, RuntimeError)):
        other(slots, hidden)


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
    """Qwen3-14B: 27.5 GiB of weights, and 6.25 GiB of cache for its whole context. A share of 0.4 holds 32 GiB."""
    card, weights = 80 * GIB, int(27.5 * GIB)
    assert memory_share(card - GIB, card) == 0.88
    assert memory_share(card // 2, card) == 0.4  # another program has half the card
    beside_hf = memory_share(card - GIB - weights, card, weights) * card
    assert weights + 6.25 * GIB + 2 * GIB < beside_hf < card - weights - 12 * GIB
    launch = Launch(tmp_path, VllmSettings(), torch.device("cpu"), torch.bfloat16, None, False)
    assert launch.settings.gpu_memory_utilization is None and launch.arguments()["max_model_len"] == -1
