"""These tests run the decode step that a GPU captures. On a CPU it uses the same static buffers, uncaptured."""

import weakref
from dataclasses import replace

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from hybridlink.config.generation import Rules, Sampling
from rollout.engine import graphs, transfers
from rollout.engine.batch import PADDING
from rollout.engine.states import IDLE_CONTROLS
from rollout.episode import generate, make_request
from tests.support.engines import engine_for, together
from tests.support.tiny import assert_same_episode, make_lookahead_model, make_model, restless

SAMPLINGS = [Sampling(), Sampling(temperature=1), Sampling(temperature=0.7, top_k=9, top_p=0.9)]


def requests(model, samplings=SAMPLINGS, exit_rules=("head", "sampled")):
    return [
        make_request(model, "Add" * seed, Rules(budget=20 + seed, span=span, draft="none"), sampling, seed)
        for seed, sampling in enumerate(samplings)
        for span in [{"min_steps": 1, "max_steps": 5, "exit_rule": rule} for rule in exit_rules]
    ]


def assert_same_as_eager(engine, batch):
    episodes = generate(engine, batch)
    assert sum(episode.latent_steps for episode in episodes) > 5
    for ours, theirs in zip(episodes, together(engine.model, batch), strict=True):
        assert_same_episode(ours, theirs)
        assert ours.logprobs == pytest.approx(theirs.logprobs, abs=1e-3)


@pytest.mark.parametrize("family", ["qwen3", "gemma2", "gpt2"])
def test_static_buffers_give_the_eager_episodes(tmp_path, family, logged):
    model = restless(make_model(tmp_path, family=family))
    engine = engine_for(model, graphs=True, max_batch=4)
    assert_same_as_eager(engine, requests(model))
    assert_same_as_eager(engine, requests(model, [Sampling(repetition_penalty=1.3), SAMPLINGS[1]], ["cosine", "head"]))
    assert engine.core.hf.runner.describe()["decode_step"] == "graphs" and not logged.records


@pytest.mark.parametrize(("family", "candidates", "merges"), [("qwen3", 0, True), ("gemma3_text", 128, False)])
@torch.inference_mode()
def test_the_decode_step_traces_as_one_graph_with_static_shapes_and_no_host_read(tmp_path, family, candidates, merges):
    model = make_lookahead_model(tmp_path, 3, family=family) if merges else make_model(tmp_path, family=family)
    engine = engine_for(restless(model), graphs=True, cache_tokens=256)
    generate(engine, requests(model)[:1])
    traced = []

    def record(graph, inputs):
        traced.append((graph, inputs))
        return graph

    table, controls = torch.tensor(PADDING)[:, None].repeat(1, 8), torch.tensor([IDLE_CONTROLS] * 8).double()
    history = torch.randint(5, 9, (8, 24)).int() if merges else None
    arguments = graphs.StepInputs(table, torch.zeros(8, 32), torch.zeros(9).int(), controls, history), candidates
    step = engine.core.hf.runner.graphs.step
    outputs = torch.compile(step, backend=record, fullgraph=True, dynamic=False)(*arguments)
    torch.testing.assert_close(outputs, step(*arguments))
    ((graph, inputs),) = traced
    calls = [str(node.target) for node in graph.graph.nodes]
    assert sum("paged_decode" in call for call in calls) == model.config.num_hidden_layers
    assert "argmax" in calls and any(("unfold" if merges else "gelu") in call for call in calls)
    # Fake tensors have no values, so a read on the host, or a shape that depends on a value, would raise.
    with FakeTensorMode() as mode:
        graph(*map(mode.from_tensor, inputs))


@pytest.mark.parametrize("make", [make_model, make_lookahead_model])
def test_each_pass_is_launched_before_the_last_is_read(tmp_path, monkeypatch, make):
    model = restless(make(tmp_path))
    engine, result = engine_for(model, graphs=True), transfers.Download.result
    launched_at_read = []
    monkeypatch.setattr(
        transfers.Download, "result", lambda own: launched_at_read.append(engine.core.batches_computed) or result(own)
    )
    batch = requests(model, [Sampling(temperature=1)] * 8, ["head"])
    episodes = generate(engine, batch)
    assert sum(episode.latent_steps for episode in episodes) > 5
    assert launched_at_read[:15] == [*range(2, 17)]


@pytest.fixture
def traces(monkeypatch):
    """This list gets the calls in each graph that `torch.compile` traces. The graphs then run as they were traced."""
    traced, compile_ = [], torch.compile

    def record(graph, inputs):
        traced.append([str(node.target) for node in graph.graph.nodes])
        return graph

    monkeypatch.setattr(torch, "compile", lambda function, **options: compile_(function, backend=record, **options))
    torch.compiler.reset()
    return traced


def test_one_layer_is_compiled_for_all_layers_batches_and_cache_sizes(tmp_path, monkeypatch, traces, logged):
    monkeypatch.setattr(graphs, "_COMPILE_AFTER", 10)
    model = restless(make_model(tmp_path, family="qwen2", num_hidden_layers=3))
    for cache_tokens in (512, 1024):
        engine = engine_for(model, graphs=True, compile=True, cache_tokens=cache_tokens)
        generate(engine, [replace(requests(model)[0], rules=Rules(budget=4))])
        assert engine.core.hf.runner.describe()["decode_step"] == "graphs"
        assert_same_as_eager(engine, requests(model, SAMPLINGS[:2]))
        assert engine.core.hf.runner.describe()["decode_step"] == "compiled graphs"
        assert len(engine.core.hf.runner.graphs) > 1
    (layer,) = (calls for calls in traces if any("paged_decode" in call for call in calls))
    assert sum("function linear" in call for call in layer) == 4  # Three of the seven projections are fused away.
    assert len(traces) == 3  # The others are the sampler and the link.

    with torch.no_grad():
        model.backbone.model.layers[1].self_attn.v_proj.weight.neg_()
    engine.core.reset_cache()
    assert_same_as_eager(engine, requests(model, SAMPLINGS[:2]))

    fused = weakref.ref(engine.core.hf.runner.graphs.step._backbone.model.layers[0].mlp.up_proj.weight)
    engine.core.sleep()
    assert fused() is None
    assert_same_as_eager(engine, requests(model, SAMPLINGS[:2]))
    assert len(traces) == 3 and "failed" not in logged.text


def test_one_step_of_the_link_is_compiled_for_all_tokens_of_a_chunk_and_all_batches(tmp_path, traces, logged):
    model = restless(make_lookahead_model(tmp_path, 5))
    engine = engine_for(model, graphs=True, compile=True)
    engine.core.hf.runner.graphs.compile()
    assert_same_as_eager(engine, requests(model, SAMPLINGS[:2]))
    assert len(engine.core.hf.runner.graphs) > 1 and "failed" not in logged.text
    assert sum(calls.count("unfold") for calls in traces) == 1  # Each step looks up its n-gram hints once.


@pytest.mark.slow
def test_the_step_that_inductor_compiles_gives_the_eager_episodes(tmp_path, logged):
    torch.compiler.reset()
    model = restless(make_lookahead_model(tmp_path, 3, family="qwen3"))
    engine = engine_for(model, graphs=True, compile=True, cache_tokens=512)
    engine.core.hf.runner.graphs.compile()
    assert_same_as_eager(engine, requests(model, SAMPLINGS[:2]))
    assert engine.core.hf.runner.describe()["decode_step"] == "compiled graphs", logged.text


@pytest.mark.parametrize("fault", ["compiler", "hidden states", "tokens"])
def test_a_graph_that_fails_its_check_gives_way_with_a_reason(model, monkeypatch, logged, fault):
    call = graphs.DecodeStep.__call__

    def faulty(step, *arguments):
        if step.compiled:
            raise RuntimeError("no C compiler")
        hidden, decisions = call(step, *arguments)
        if fault == "tokens":
            decisions.table[:, 0] = 7
        return hidden * (2 if fault == "hidden states" else 1), decisions

    monkeypatch.setattr(graphs.DecodeStep, "__call__", faulty)
    engine = engine_for(restless(model), graphs=True, compile=True)
    engine.core.hf.runner.graphs.compile()
    assert_same_as_eager(engine, requests(model))
    assert "no C compiler); graphs are captured without torch.compile" in logged.text
    assert ("differs from the reference); it runs eagerly" in logged.text) == (fault != "compiler")
    assert engine.core.hf.runner.describe()["decode_step"] == ("graphs" if fault == "compiler" else "eager")


def test_a_graph_whose_link_writes_other_chunks_fails_its_check(tmp_path, monkeypatch, logged):
    call = graphs.DecodeStep.__call__
    monkeypatch.setattr(
        graphs.DecodeStep,
        "__call__",
        lambda step, inputs, candidates: call(
            step, inputs if inputs.history is None else inputs._replace(history=inputs.history * 0 + 9), candidates
        ),
    )
    engine = engine_for(restless(make_lookahead_model(tmp_path)), graphs=True)
    assert_same_as_eager(engine, requests(engine.model))
    assert "differs from the reference); it runs eagerly" in logged.text


def test_a_bucket_holds_its_batch_with_little_padding():
    assert all(size <= graphs.bucket(size) <= 2 * size for size in range(1, 600))
    assert len({graphs.bucket(size) for size in range(1, 321)}) == 14
