"""The memory formulas of `--dry-run` agree with what a real model allocates."""

import json
import subprocess
import sys

import pytest
import torch
from transformers import AutoConfig

from hybridlink.config.run import RunSettings
from hybridlink.data.sources import Source
from hybridlink.model.agent_config import AgentConfig
from hybridlink.model.checkpoint import load_model
from hybridlink.model.weights import make_trainable
from hybridlink.training.estimate import micro_batches
from hybridlink.training.estimate.memory import GIB, Rank, saved_per_position, skeleton
from hybridlink.training.estimate.rl import longest_prompt, plan_rl
from hybridlink.training.rl.config import RLConfig
from hybridlink.training.sft.config import SFTConfig
from tests.support.architectures import make_architecture
from tests.support.live_bytes import LiveBytes
from tests.support.tiny import ROOT, make_base, make_tokenizer, write_rows

LAYERS = 6
SIZES = {"hidden_size": 64, "intermediate_size": 224, "head_dim": 24, "num_hidden_layers": LAYERS}
# Without DeepSpeed, the weights that learn are fp32 and run under autocast.
KINDS = {"bf16": ({}, True), "autocast": ({}, False), "lora": ({"lora": {"rank": 4}}, False)}


def per_position(config, sharded):
    """Return the bytes held after the forward pass and at the peak. Two lengths are compared, so weights cancel."""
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
    monkeypatch.setattr("hybridlink.model.attention._has_amx", lambda: True)  # It stays in bf16, as on a GPU.
    settings, sharded = KINDS[kind]
    base = make_base(tmp_path, family, **SIZES)
    config = RunSettings(model=str(base), output=tmp_path, gradient_checkpointing=checkpointing, **settings)
    held, peak = per_position(config, sharded)
    if not checkpointing:
        saved = saved_per_position(skeleton(config.model), config, mixed=kind == "autocast")
        assert LAYERS * saved == pytest.approx(held, rel=0.1)
    assert Rank.of(config, 1, {} if sharded else None).backward(1)["activations"] == pytest.approx(peak, rel=0.15)


@pytest.mark.slow
def test_the_peak_of_a_whole_update_is_within_15_percent_with_and_without_deepspeed(tmp_path):
    pytest.importorskip("deepspeed")
    subprocess.run([sys.executable, "-m", "tests.support.live_bytes", tmp_path], cwd=ROOT, check=True)
    ratios = json.loads((tmp_path / "ratios.json").read_text())
    assert len(ratios) == 6 and ratios == dict.fromkeys(ratios, pytest.approx(1, abs=0.15))


def qwen3_config(folder, width, mlp, layers, heads):
    """Write the config of a full-size model, and no weights."""
    sizes = {"hidden_size": width, "intermediate_size": mlp, "num_hidden_layers": layers, "num_attention_heads": heads}
    AutoConfig.for_model("qwen3", num_key_value_heads=8, tie_word_embeddings=True, **sizes).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return {"model": str(folder), "data": "unread", "output": "unwritten"}


def test_short_episodes_without_tools_are_not_planned_as_if_they_filled_the_context(tmp_path):
    """This LoRA run on Qwen3-4B's shape peaked at 9.7 GiB on an H100."""
    values = qwen3_config(tmp_path, 2560, 9728, 36, 32) | {"lora": {"rank": 32}, "gradient_checkpointing": True}
    values |= {"prompts_per_step": 2, "group_size": 4, "minibatches": 1, "micro_batch_tokens": 9000}
    values |= {"rules": {"budget": 120, "max_context": 1501}, "deepspeed": ROOT / "configs/deepspeed/zero2.json"}
    config = RLConfig(**values)
    problems = Source(path=str(write_rows(tmp_path / "rows.jsonl", [{"question": "Sum?", "answer": "0"}]))).problems()
    prompt = longest_prompt(config, AgentConfig(), problems)
    assert 9.7 < plan_rl(config, 1, 1, prompt=prompt).update_tensors / GIB < 1.25 * 9.7
    assert longest_prompt(config, AgentConfig(tools=("python",)), problems) is None


def test_micro_batches_grow_with_the_card_unless_the_user_has_sized_them(tmp_path, monkeypatch):
    values = qwen3_config(tmp_path / "dense", 2048, 6144, 28, 16)

    def sizes(gib, **changes):
        monkeypatch.setattr(micro_batches, "_gpu_memory", lambda: [gib * GIB] * 2)
        sft, rl = SFTConfig(**values | changes), RLConfig(**values | changes).learner_settings
        return micro_batches.fit_sft(sft, 1).micro_batch_tokens, micro_batches.fit_rl(rl, 1, None).micro_batch_tokens

    small, medium, large = sizes(24), sizes(80), sizes(140)
    assert small[0] is None and 1024 <= medium[0] < large[0] and small[1] < medium[1] < large[1]
    assert sizes(80, micro_batch_tokens=99) == (99, 99)
    assert sizes(80, gradient_checkpointing=True) == (16384, RLConfig(**values).micro_batch_tokens)
    assert sizes(80, model=str(make_architecture(tmp_path / "recurrent", "qwen3_5_text")))[0] is None
