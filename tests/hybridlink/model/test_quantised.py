"""QLoRA trains and merges on the real bitsandbytes."""

import pytest
import torch
from safetensors.torch import load_file

from hybridlink.config.run import RunSettings
from hybridlink.errors import InputError
from hybridlink.model.checkpoint import load_model
from hybridlink.model.weights import make_trainable, trainable, weights_to_save
from tests.support.learner import disturb, make_learner
from tests.support.sft import settings
from tests.support.tiny import make_base, read_lines
from train_sft import train

pytest.importorskip("bitsandbytes")
WIDE = {"hidden_size": 64, "head_dim": 16, "intermediate_size": 128}  # NF4 has a scale for each 64 weights.


def test_it_trains_on_rounded_weights_and_merges_into_the_exact_ones(tmp_path):
    base, ids, models = make_base(tmp_path, "qwen2", **WIDE), torch.arange(5, 25), []
    for quantize in (False, True):
        model = load_model(base, "cpu", new_link=True)
        config = RunSettings(model="", output="", lora={"rank": 2, "quantize": quantize})
        torch.manual_seed(0)
        make_trainable(model, config, backbone=True, link=False, sharded=False)
        disturb(trainable(model).values(), 0.01)
        models.append(model)
    exact, rounded = (model.hidden(model.embed(ids), [20]) for model in models)
    assert 0.01 < (rounded - exact).norm() / exact.norm() < 0.5
    assert not [name for name, _ in models[1].named_parameters() if name.endswith("base_layer.weight")]
    first_adapters = (model.backbone.model.layers[0].self_attn.v_proj.lora_A.default.weight for model in models)
    gradients = [
        torch.autograd.grad(states[:, 0].sum(), weight)[0].flatten()
        for states, weight in zip((exact, rounded), first_adapters, strict=True)
    ]
    assert torch.cosine_similarity(*gradients, dim=0) > 0.7
    saved = (weights_to_save(model, torch.float32) for model in models)
    torch.testing.assert_close(*({k: v for k, v in own.items() if k.startswith("model.")} for own in saved))


def test_sft_learns_with_it_and_rl_refuses_it(tmp_path, eight):
    base = make_base(tmp_path / "base", **WIDE)
    config = settings(base, eight, tmp_path / "run", lora={"rank": 4, "quantize": True}, gradient_checkpointing=True)
    train(config)
    losses = [row["loss"] for row in read_lines(config.output / "metrics.jsonl") if row["stage"] == "format_activation"]
    before, after = (load_file(folder / "model.safetensors") for folder in (base, config.output / "final"))
    assert losses[-1] < losses[0] and before.keys() == after.keys()
    with pytest.raises(InputError, match=r"lora\.quantize"):
        make_learner(config.output / "final", lora={"quantize": True})
