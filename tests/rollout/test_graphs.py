"""The decode step that a GPU captures. On a CPU it runs in the same static buffers, uncaptured."""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.overrides import TorchFunctionMode

from hybridlink.config.generation import EngineSettings, Rules, Sampling
from rollout.agent import make_request
from rollout.engine import graphs
from rollout.engine.batch import PADDING
from rollout.envs.loop import AgentLoop
from tests.support.tiny import assert_same_episode, make_model, restless

SAMPLINGS = [Sampling(), Sampling(temperature=1), Sampling(temperature=0.7, top_k=9, top_p=0.9)]


def requests(model, samplings=SAMPLINGS, exit_rules=("head", "sampled")):
    return [
        make_request(model, "Add" * seed, Rules(budget=20 + seed, span=span), sampling, seed)
        for seed, sampling in enumerate(samplings)
        for span in [{"min_steps": 1, "max_steps": 5, "exit_rule": rule} for rule in exit_rules]
    ]


def static_engine(model, compiled=False):
    engine = AgentLoop(model, settings=EngineSettings(compile=compiled, cache_tokens=2048))
    engine.hf.runner.use_graphs()
    return engine


def assert_same_as_eager(engine, batch):
    episodes = engine.generate(batch)
    assert sum(episode.latent_steps for episode in episodes) > 5
    for ours, theirs in zip(episodes, AgentLoop(engine.model).generate(batch), strict=True):
        assert_same_episode(ours, theirs)
        assert ours.logprobs == pytest.approx(theirs.logprobs, abs=1e-3)


@pytest.mark.parametrize("family", ["qwen3", "gemma2", "gpt2"])
def test_static_buffers_give_the_eager_episodes(tmp_path, family, logged):
    model = restless(make_model(tmp_path, family=family))
    engine = static_engine(model)
    assert_same_as_eager(engine, requests(model))
    assert_same_as_eager(engine, requests(model, [Sampling(repetition_penalty=1.3), SAMPLINGS[1]], ["cosine", "head"]))
    assert engine.hf.runner.describe()["decode_step"] == "graphs" and not logged.records


@pytest.mark.parametrize(("family", "filtered"), [("qwen3", False), ("gemma3_text", True)])
@torch.inference_mode()
def test_the_decode_step_traces_as_one_graph_with_static_shapes_and_no_host_read(tmp_path, family, filtered):
    model = restless(make_model(tmp_path, family=family))
    engine = static_engine(model)
    engine.generate(requests(model)[:1])
    traced = []

    def record(graph, inputs):
        traced.append((graph, inputs))
        return graph

    controls = engine.hf.runner.graphs._padding[1].repeat(8, 1)
    arguments = torch.tensor(PADDING)[:, None].repeat(1, 8), torch.zeros(8, 32), torch.zeros(9).int(), controls
    step = engine.hf.runner.graphs.step
    hidden, table = torch.compile(step, backend=record, fullgraph=True, dynamic=False)(*arguments, filtered)
    torch.testing.assert_close((hidden, table), step(*arguments, filtered))
    ((graph, inputs),) = traced
    calls = [str(node.target) for node in graph.graph.nodes]
    assert sum("paged_decode" in call for call in calls) == model.config.num_hidden_layers
    assert any("gelu" in call for call in calls) and "argmax" in calls  # the link and the sampler are in it
    # Fake tensors have no values: a read on the host, or a shape that depends on one, would raise.
    with FakeTensorMode() as mode:
        graph(*map(mode.from_tensor, inputs))


def test_a_step_reads_the_device_once_and_latents_stay_there(model):
    class Reads(TorchFunctionMode):
        count = 0

        def __torch_function__(self, function, types, args=(), kwargs=None):
            self.count += function is torch.Tensor.cpu
            return function(*args, **kwargs or {})

    engine = static_engine(restless(model))
    with Reads() as reads:
        episodes = engine.generate(requests(model, [Sampling(temperature=1)] * 3, ["head"]))
    assert sum(episode.latent_steps for episode in episodes) > 5
    assert reads.count == engine.batches_computed and engine.hf.runner.latents_uploaded == 0


def test_the_backbone_is_compiled_once_for_all_batch_sizes(model, monkeypatch, logged):
    compiled, compile_ = [], torch.compile
    monkeypatch.setattr(torch, "compile", lambda function, **options: compile_(function, backend=record, **options))

    def record(graph, inputs):
        compiled.append(any("paged_decode" in str(node.target) for node in graph.graph.nodes))
        return graph

    torch.compiler.reset()
    engine = static_engine(restless(model), compiled=True)
    assert_same_as_eager(engine, requests(model, SAMPLINGS[:2]))
    assert len(engine.hf.runner.graphs) > 2 and compiled == [True, False]
    assert engine.hf.runner.describe()["decode_step"] == "compiled graphs"


@pytest.mark.parametrize("fault", ["compiler", "hidden states", "tokens"])
def test_a_graph_that_fails_its_check_gives_way_with_a_reason(model, monkeypatch, logged, fault):
    call = graphs.DecodeStep.__call__

    def faulty(step, *arguments):
        if step.compiled:
            raise RuntimeError("no C compiler")
        hidden, table = call(step, *arguments)
        if fault == "tokens":
            table[:, 0] = 7
        return hidden * (2 if fault == "hidden states" else 1), table

    monkeypatch.setattr(graphs.DecodeStep, "__call__", faulty)
    engine = static_engine(restless(model), compiled=True)
    assert_same_as_eager(engine, requests(model))
    assert "no C compiler); graphs are captured without torch.compile" in logged.text
    assert ("differs from the reference); it runs eagerly" in logged.text) == (fault != "compiler")
    assert engine.hf.runner.describe()["decode_step"] == ("graphs" if fault == "compiler" else "eager")


def test_a_bucket_holds_its_batch_with_little_padding():
    assert all(size <= graphs.bucket(size) <= 2 * size for size in range(1, 600))
    assert len({graphs.bucket(size) for size in range(1, 321)}) == 14
