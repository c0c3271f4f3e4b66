import math
from dataclasses import replace

import pytest
import torch

from hybridlink.config.generation import Rules, Sampling
from hybridlink.episode import Text, Thought
from hybridlink.errors import InputError, RunStopped
from rollout.engine.sampling import BLOCK, candidates_for, distribution
from rollout.episode import make_request
from tests.support.engines import engine_for, finish, together
from tests.support.tiny import assert_same_episode, favour, make_model, restless

TEXT = Rules(budget=16, text_only=True, loop_window=0)


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    return restless(make_model(tmp_path_factory.mktemp("base")))


def sample(logits, settings):
    controls = torch.tensor([(own.temperature, own.top_k, own.top_p) for own in settings], dtype=torch.float64)
    odds = distribution(logits, *controls.T, max(candidates_for(own, logits.size(1)) for own in settings))
    rows = torch.arange(len(logits))
    tokens = odds.draw(seeds=rows // 100, positions=rows % 100)
    return tokens, odds.logprob(tokens)


def ask(model, sampling=Sampling(), rules=TEXT, **more):  # noqa: B008
    return replace(make_request(model, "Add", rules, sampling, 0), **more)


def tokens_of(episode):
    return [token for text in episode.of_type(Text) for token in text.ids]


def test_each_row_follows_its_own_filtered_distribution():
    cases = [
        (Sampling(temperature=1), [0.1, 0.4, 0, 0.3, 0.2]),
        (Sampling(temperature=0.5), [1 / 30, 16 / 30, 0, 9 / 30, 4 / 30]),
        (Sampling(temperature=1, top_k=2), [0, 4 / 7, 0, 3 / 7, 0]),
        (Sampling(temperature=1, top_p=0.75), [0, 4 / 9, 0, 3 / 9, 2 / 9]),
        (Sampling(temperature=1, top_k=2, top_p=0.5), [0, 1.0, 0, 0, 0]),
    ]
    first = BLOCK - 2  # The five tokens lie in two blocks.
    logits = torch.tensor([0.0] * first + [0.1, 0.4, 0.0, 0.3, 0.2]).log().repeat(2000 * len(cases), 1)
    tokens, logprobs = sample(logits, [settings for settings, _ in cases] * 2000)
    for index, (_, expected) in enumerate(cases):
        own = tokens[index :: len(cases)] - first
        assert (own.bincount(minlength=5) / len(own)).tolist() == pytest.approx(expected, abs=0.035)
        torch.testing.assert_close(logprobs[index :: len(cases)].exp(), torch.tensor(expected)[own])


def test_sums_and_maxima_by_blocks_equal_those_over_the_whole_vocabulary():
    logits, ones = 3 * torch.randn(9, 3 * BLOCK + 5, generator=torch.Generator().manual_seed(0)), torch.ones(9)
    logits[0, -1] = 99
    odds = distribution(logits, 0.7 * ones, 0 * ones, ones, 0)
    assert torch.equal(odds.argmax(), logits.argmax(-1))
    torch.testing.assert_close(odds.scaled - odds.log_total[:, None], (logits / 0.7).log_softmax(-1))


def test_rounding_seldom_changes_a_sampled_token():
    torch.manual_seed(0)
    logits = torch.randn(2000, 999)
    first, second = (
        sample(values, [Sampling(temperature=1)] * len(logits))[0]
        for values in (logits, logits + 1e-2 * torch.randn_like(logits))
    )
    assert (first != second).float().mean() < 0.02 and len(first.unique()) > 600


@pytest.mark.parametrize("static_buffers", [False, True])
def test_no_sampling_value_and_no_nan_fails_another_sequence(shared, static_buffers):
    engine = engine_for(shared, static_buffers)
    as_greedy = [{"temperature": 1e-38}, {"temperature": 1e-320}, {"top_p": 1e-60}, {"top_k": 1}]
    wild = [{"temperature": 1e308}, {"top_k": 10**30}]
    wild += [] if static_buffers else [{"repetition_penalty": 1e-300}, {"repetition_penalty": 1e300}]
    plain = ask(shared, Sampling(temperature=1), Rules(budget=16))
    poisoned = replace(plain, history=(plain.prompt, Thought(torch.full((2, 32), torch.nan))))
    extremes = [ask(shared, Sampling(**{"temperature": 1} | values)) for values in as_greedy + wild]
    broken, bystander, *others = finish(engine, [poisoned, plain, *extremes])
    assert isinstance(broken.error, RunStopped)
    alone, greedy = together(shared, [plain, ask(shared)])
    assert_same_episode(bystander.episode(), alone)
    assert all(tokens_of(other.episode()) == tokens_of(greedy) for other in others[: len(as_greedy)])
    assert all(other.end and all(map(math.isfinite, other.episode().logprobs)) for other in others)


@pytest.mark.parametrize(
    ("sampling", "more"),
    [(Sampling(repetition_penalty=1.7), {}), (Sampling(), {"frequency_penalty": 0.4, "presence_penalty": 0.9})],
)
def test_penalties_follow_their_formulas_for_one_request_alone(shared, sampling, more):
    request = ask(shared, sampling, top_logprobs=3, **more)
    sequence, mate = finish(engine_for(shared), [request, ask(shared)])
    assert_same_episode(mate.episode(), together(shared, [ask(shared)])[0])
    assert sequence.ids != mate.ids and not mate.top_logprobs
    layout, start = shared.lay_out([sequence.episode()]), len(request.prompt.ids)
    logits = shared.head.mask_logits(shared.head.logits(shared.hidden_of(layout))[:-1], layout.logit_mask[1:]).detach()
    for position, top in zip(range(start, len(sequence.ids)), sequence.top_logprobs, strict=True):
        own, penalty = logits[position - 1], sampling.repetition_penalty
        for token in set(sequence.ids[:position]):
            own[token] = own[token] / penalty if own[token] > 0 else own[token] * penalty
            if count := sequence.ids[start:position].count(token):
                own[token] -= request.presence_penalty + count * request.frequency_penalty
        values, ids = own.log_softmax(-1).topk(3)
        assert top == pytest.approx(dict(zip(ids.tolist(), values.tolist(), strict=True)), abs=1e-4)
        assert sequence.ids[position] == ids[0]


def test_a_logit_mask_hook_steers_its_own_text_and_fails_alone(shared):
    def only(tokens):
        return lambda sequence: torch.isin(torch.arange(shared.renderer.size), torch.tensor(tokens(sequence)))

    counting = ask(shared, Sampling(temperature=1), allowed_tokens=only(lambda own: [20 + len(own.open_ids)]))
    faulty = [ask(shared, allowed_tokens=hook) for hook in (only(lambda _: [-1]), lambda _: 1 / 0)]
    counted, empty, thrown, mate = finish(engine_for(shared), [counting, *faulty, ask(shared)])
    assert tokens_of(counted.episode()) == [*range(20, 36)] and mate.end == "budget"
    assert isinstance(empty.error, InputError) and isinstance(thrown.error, ZeroDivisionError)


def test_a_stop_string_ends_the_turn_but_not_inside_a_think_block(model):
    (letter,), think = model.renderer.encode("x"), model.renderer.think
    favour(model, {letter: 50})
    stopped, other = together(model, [ask(model, stop=("never", "xxx")), ask(model)])
    assert (stopped.output, stopped.end, other.end) == ("xxx", "stop", "budget")
    favour(model, {letter: 50, think: 60})
    assert together(model, [ask(model, stop=("xxx",))])[0].end == "budget"
