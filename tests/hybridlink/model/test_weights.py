"""A learner saves its weights merged, and sends them to its rollout workers in buckets."""

import pytest
import torch
from safetensors.torch import load_file

from hybridlink.config.run import RunSettings
from hybridlink.model.checkpoint import load_model
from hybridlink.model.weights import (
    LINK_PREFIX,
    checkpoint_layout,
    make_trainable,
    plain_parameters,
    trainable,
    weight_buckets,
    weights_to_save,
)
from tests.support.architectures import make_architecture
from tests.support.learner import disturb
from tests.support.tiny import FAMILIES, make_model, save


@pytest.fixture
def mixtral(tmp_path):
    return make_model(tmp_path / "base", family="mixtral", num_local_experts=2, **FAMILIES["llama"])


def test_buckets_hold_every_weight_once_in_the_models_dtype_and_split_no_block(model):
    buckets = list(weight_buckets(model, torch.bfloat16, size=1))
    names = [name for bucket in buckets for name in bucket.shapes]
    assert names == list(plain_parameters(model)) and len(buckets) > 5
    assert {sum("self_attn" in name for name in bucket.shapes) for bucket in buckets} == {0, 4}
    for bucket in buckets:
        expected = {name: plain_parameters(model)[name].bfloat16() for name in bucket.shapes}
        torch.testing.assert_close(bucket.tensors(), expected, atol=0, rtol=0)


def test_a_rank_that_only_helps_to_gather_keeps_nothing(model):
    helping, sending = (list(weight_buckets(model, torch.float32, keep, size=1)) for keep in (False, True))
    assert len(helping) == len(sending) and not any(bucket.data.numel() for bucket in helping)


def test_adapters_and_anchor_rows_are_folded_in_and_rounded_once(model):
    make_trainable(model, RunSettings(model="", output="", lora={"rank": 2}), backbone=True, link=False, sharded=False)
    disturb(trainable(model).values(), 0.1)
    exact = weights_to_save(model, torch.float32)
    changed = {name for name, value in plain_parameters(model).items() if not torch.equal(value, exact[name])}
    assert {"model.embed_tokens.weight", "model.layers.1.mlp.up_proj.weight"} <= changed
    rounded = {name: value.bfloat16() for name, value in exact.items()}
    torch.testing.assert_close(weights_to_save(model, torch.bfloat16), rounded, atol=0, rtol=0)


def test_a_mixtrals_buckets_turn_into_the_layout_that_vllm_loads(mixtral, tmp_path):
    stock, convert = load_file(tmp_path / "base" / "model.safetensors"), checkpoint_layout(mixtral.config)
    assert plain_parameters(mixtral).keys() - stock.keys() > {"model.layers.0.mlp.experts.gate_up_proj"}
    sent = {}
    for bucket in weight_buckets(mixtral, torch.float32, size=1):
        sent |= convert({name: value for name, value in bucket.tensors().items() if not name.startswith(LINK_PREFIX)})
    sent["model.embed_tokens.weight"] = sent["model.embed_tokens.weight"][: len(stock["model.embed_tokens.weight"])]
    torch.testing.assert_close(sent, stock, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("family", "buffer"), [("deepseek_v3", "e_score_correction_bias"), ("gemma4_text", "layer_scalar")]
)
def test_buffers_are_saved_and_synced_unchanged(tmp_path, family, buffer):
    base = make_architecture(tmp_path / "base", family)
    before = load_file(base / "model.safetensors")
    after = load_file(save(load_model(base, "cpu", new_link=True), tmp_path / "saved") / "model.safetensors")
    names = [name for name in before if name.endswith(buffer)]
    assert names and before.keys() == after.keys() and all(torch.equal(before[name], after[name]) for name in names)
    narrow = load_model(base, "cpu", torch.bfloat16, new_link=True)
    sent, held = weights_to_save(narrow, torch.bfloat16), narrow.backbone.state_dict()
    torch.testing.assert_close({name: sent[name] for name in held}, dict(held), atol=0, rtol=0)


@pytest.mark.parametrize("family", ["qwen3_moe", "glm4_moe", "qwen3_5_moe_text", "mamba2"])
def test_a_checkpoint_with_merged_lora_has_the_base_models_names_and_the_trained_states(tmp_path, family):
    model = load_model(make_architecture(tmp_path / "base", family), "cpu", new_link=True)
    ids = torch.arange(5, 25)
    untrained = model.hidden(model.embed(ids), [20])
    make_trainable(model, RunSettings(model="", output="", lora={"rank": 2}), backbone=True, link=False, sharded=False)
    disturb(trainable(model).values(), 0.02)
    trained = model.hidden(model.embed(ids), [20])
    merged = load_model(save(model, tmp_path / "saved"), "cpu")
    assert (trained - untrained).abs().max() > 0.01
    torch.testing.assert_close(merged.hidden(merged.embed(ids), [20]), trained, atol=1e-4, rtol=0)
    before, after = (load_file(tmp_path / name / "model.safetensors") for name in ("base", "saved"))
    assert before.keys() == after.keys()
    if family == "qwen3_moe":
        assert not any(torch.equal(before[name], after[name]) for name in before if ".experts." in name)
