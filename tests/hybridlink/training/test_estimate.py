"""The memory formulas of `--dry-run` against what a real model allocates."""

import json
import subprocess
import sys

import pytest
import torch

from hybridlink.config.run import RunSettings
from hybridlink.model.checkpoint import load_model
from hybridlink.model.weights import make_trainable
from hybridlink.training.estimate.memory import Rank, saved_per_position, skeleton
from tests.support.live_bytes import LiveBytes
from tests.support.tiny import ROOT, make_base

LAYERS = 6
SIZES = {"hidden_size": 64, "intermediate_size": 224, "head_dim": 24, "num_hidden_layers": LAYERS}
# Without DeepSpeed, the weights that learn are fp32 and run under autocast.
KINDS = {"bf16": ({}, True), "autocast": ({}, False), "lora": ({"lora": {"rank": 4}}, False)}


def per_position(config, sharded):
    """The bytes held after the forward pass and at the peak. Two lengths are compared, so that weights cancel."""
    model = load_model(config.model, "cpu", torch.bfloat16, new_link=True).train()
    make_trainable(model, config, backbone=True, link=False, sharded=sharded)

    def measure(length):
        with LiveBytes() as counter:
            with torch.autocast("cpu", torch.bfloat16, enabled=not sharded):
                loss = model.hidden(model.embed(torch.arange(length)), [length]).sum()
            held = sum(counter.live.values())
            loss.backward()
        model.zero_grad()
        return held, counter.peak

    return [(long - short) / 100 for short, long in zip(measure(150), measure(250), strict=True)]


@pytest.mark.parametrize(("family", "kind"), [("llama", "bf16"), *(("qwen3", kind) for kind in KINDS)])
@pytest.mark.parametrize("checkpointing", [False, True], ids=["plain", "checkpointed"])
def test_the_activations_are_what_autograd_keeps(tmp_path, monkeypatch, family, kind, checkpointing):
    monkeypatch.setattr("hybridlink.model.attention._has_amx", lambda: True)  # attention stays in bf16, as on a GPU
    settings, sharded = KINDS[kind]
    base = make_base(tmp_path, family, **SIZES)
    config = RunSettings(model=str(base), output=tmp_path, gradient_checkpointing=checkpointing, **settings)
    held, peak = per_position(config, sharded)
    if not checkpointing:
        saved = saved_per_position(skeleton(config.model), config, mixed=kind == "autocast")
        assert LAYERS * saved == pytest.approx(held, rel=0.1)
    assert Rank.of(config, 1, sharded).backward(1)["activations"] == pytest.approx(peak, rel=0.15)


@pytest.mark.slow
def test_the_peak_of_a_whole_update_is_within_15_percent_with_and_without_deepspeed(tmp_path):
    pytest.importorskip("deepspeed")
    subprocess.run([sys.executable, "-m", "tests.support.live_bytes", tmp_path], cwd=ROOT, check=True)
    ratios = json.loads((tmp_path / "ratios.json").read_text())
    assert len(ratios) == 6 and ratios == dict.fromkeys(ratios, pytest.approx(1, abs=0.15))
