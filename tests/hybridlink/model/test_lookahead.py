import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hybridlink.model.checkpoint import load_model
from hybridlink.model.links.lookahead import LONGEST_MATCH, Context, read_history
from tests.support.tiny import make_lookahead_model, save


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_lookahead_model(tmp_path_factory.mktemp("base")).requires_grad_(False)


@pytest.fixture
def inputs(model):
    """Return hidden states [40, hidden] and repetitive histories [40, 30] with left padding."""
    torch.manual_seed(1)
    history = torch.randint(14, 44, (40, 30))
    history[torch.arange(30) < torch.randint(0, 29, (40, 1))] = -1
    return torch.randn(40, 32), history


@given(st.lists(st.integers(0, 2), min_size=1, max_size=30), st.integers(0, 5))
def test_hints_are_what_followed_the_longest_earlier_match(tokens, padding):
    following, length = [-1], 0
    for size in range(1, LONGEST_MATCH + 1):
        if found := [tokens[end] for end in range(size, len(tokens)) if tokens[end - size : end] == tokens[-size:]]:
            following, length = found, size
    context = read_history(torch.tensor([[-1] * padding + tokens]))
    assert (context.hints.tolist(), context.match.tolist()) == ([[following[-1], following[0]]], [length])


def test_training_predicts_what_generation_writes(model, inputs):
    link, (hidden, history) = model.link, inputs
    tokens, confidences = link.draft(model.embedder, hidden, history, 3)
    whole = torch.cat([history, tokens], dim=1)
    contexts = [read_history(whole[:, :end][:, -link.window :]) for end in range(30, 33)]
    context = Context(*(torch.stack(parts, dim=1).flatten(0, 1) for parts in zip(*contexts, strict=True)))
    best, probability = link.best(
        link(model.embedder, hidden.repeat_interleave(3, 0), context, torch.arange(3).repeat(40))
    )
    assert best.tolist() == tokens.flatten().tolist()
    torch.testing.assert_close(probability, confidences.flatten())


def test_a_chunk_grows_while_the_link_is_sure_and_ends_at_a_digit(model, inputs):
    link, (hidden, history) = model.link, inputs
    tokens, confidences = link.draft(model.embedder, hidden, history, 3)
    chunks, _ = link.think(model.embedder, hidden, history, torch.full((40,), 0.3))
    for first, draft, sure, chunk in zip(history[:, -1].tolist(), tokens, confidences, chunks.tolist(), strict=True):
        expected = [first]
        for token, _ in itertools.takewhile(lambda pair: pair[1] >= 0.3, zip(draft.tolist(), sure, strict=True)):
            if model.renderer.decode(expected[-1:]) in [*"0123456789"]:
                break
            expected.append(token)
        assert chunk == expected + [-1] * (4 - len(expected))
    assert {*(chunks >= 0).sum(1).tolist()} == {1, 2, 3, 4}
    alone, vectors = link.think(model.embedder, hidden, history, torch.ones(40))
    assert (alone[:, 1:] == -1).all() and torch.equal(vectors, model.embedder(history[:, -1]))


def test_a_merged_vector_keeps_the_order_of_its_tokens(model):
    vectors = model.embed_chunks([[40, 50, 60], [50, 40, 60], [50, 60]])
    assert torch.pdist(vectors).min() > 0.02 * vectors.norm(dim=1).max()


@pytest.mark.parametrize("reserved", [False, True])
def test_the_link_copies_any_token_but_anchors_and_stops(tmp_path, reserved):
    model = make_lookahead_model(tmp_path).requires_grad_(False)
    model.link.copy_head.bias[1] = 50
    hint = model.renderer.end_of_turn if reserved else 41  # Odd tokens are outside this link's vocabulary.
    tokens, _ = model.link.draft(model.embedder, torch.randn(1, 32), torch.tensor([[60, hint, 70, 60]]), 1)
    assert (tokens.item() == hint) != reserved


def test_a_checkpoint_keeps_its_link(model, inputs, tmp_path):
    loaded = load_model(save(model, tmp_path / "saved"), "cpu")
    assert loaded.agent_config == model.agent_config
    ours, theirs = (each.link.think(each.embedder, *inputs, torch.full((40,), 0.3)) for each in (model, loaded))
    torch.testing.assert_close(ours, theirs)
