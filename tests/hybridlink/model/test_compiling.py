"""Compiled training agrees with the same model in eager mode."""

import functools

import pytest
import torch

from hybridlink.config.run import RunSettings
from hybridlink.model.checkpoint import load_model
from hybridlink.model.weights import make_trainable, trainable
from hybridlink.training.compiling import compile_model
from tests.support.architectures import make_architecture
from tests.support.learner import disturb


def prepared(folder, **settings):
    model = load_model(folder, "cpu", new_link=True).train()
    torch.manual_seed(0)
    make_trainable(model, RunSettings(model="", output="", **settings), backbone=True, link=False, sharded=False)
    disturb(trainable(model).values(), 0.02)
    return model


def logprobs_and_gradients(model, lengths):
    ids = torch.arange(5, 5 + sum(lengths))
    logprobs = model.head(model.hidden(model.embed(ids), lengths), ids + 1, torch.zeros_like(ids))
    return logprobs, torch.autograd.grad(logprobs.mean(), [*trainable(model).values()], materialize_grads=True)


@pytest.fixture
def graphs(monkeypatch):
    """These graphs are traced as they are in a run, but not lowered to kernels."""
    traced = []
    monkeypatch.setattr(
        torch, "compile", functools.partial(torch.compile, backend=lambda graph, _: traced.append(graph.code) or graph)
    )
    yield traced
    torch.compiler.reset()


def test_more_layers_and_other_packings_compile_nothing_more_and_the_rotary_embedding_is_fused(tmp_path, graphs):
    model = prepared(make_architecture(tmp_path, "qwen3", num_hidden_layers=10))
    compile_model(model)
    graphs.clear()
    logprobs_and_gradients(model, [5, 6])
    first = len(graphs)
    logprobs_and_gradients(model, [9, 2, 30])
    assert len(graphs) == first < len(model.backbone.model.layers)
    assert any("rsqrt" in code and "torch.cat" in code for code in graphs)  # The q and k norms share a graph with it.
    assert any("silu" in code for code in graphs) and not any("scaled_dot_product" in code for code in graphs)


def test_recurrent_layers_and_experts_give_the_same_gradients_when_compiled(tmp_path, graphs):
    base = make_architecture(tmp_path, "qwen3_5_moe_text")
    eager, compiled = (prepared(base, gradient_checkpointing=True) for _ in range(2))
    compile_model(compiled)
    torch.testing.assert_close(*(logprobs_and_gradients(model, [5, 16]) for model in (compiled, eager)))
    assert len(graphs) > 2


@pytest.mark.slow
def test_inductors_kernels_give_the_eager_log_probs_and_gradients(tmp_path, logged):
    settings = {"lora": {"rank": 2}, "gradient_checkpointing": True}
    eager, compiled = (prepared(make_architecture(tmp_path, "qwen3"), **settings) for _ in range(2))
    compile_model(compiled)
    results = [logprobs_and_gradients(model, [5, 16]) for model in (compiled, eager)]
    torch.compiler.reset()
    assert "does not work" not in logged.text
    torch.testing.assert_close(*results, atol=1e-5, rtol=1e-3)
