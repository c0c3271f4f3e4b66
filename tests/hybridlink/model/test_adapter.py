"""`export --adapter` writes a folder that PEFT loads on the base model, and that gives the checkpoint's text mode."""

import json
import re

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from hybridlink.config.generation import Rules
from hybridlink.model.checkpoint import load_model, save_model
from hybridlink.model.export import export_model
from hybridlink.model.weights import make_trainable, trainable, weights_to_save
from hybridlink.training.rl.config import RLConfig
from hybridlink.training.sft.config import SFTConfig
from rollout import Agent
from tests.support.architectures import make_architecture
from tests.support.learner import disturb
from tests.support.tiny import make_base


def tuned(start, out, dtype=torch.float32, rl=False, **settings):
    """Save what a run would: each stage that trains the backbone moves its weights at random, and merges them."""
    config = (RLConfig if rl else SFTConfig)(model=str(start), output=out, data="generated", **settings)
    stages = ["rl"] if rl else [name for name in config.schedule() if not config.trains_link_alone(name)]
    for seed, stage in enumerate(stages):
        model = load_model(start, "cpu", dtype, new_link=True)
        recipe = (*model.agent_config.recipe, *[config.recipe("rl" if rl else "sft")] * (seed == 0))
        model.agent_config = model.agent_config.model_copy(update={"recipe": recipe})
        make_trainable(model, config, backbone=True, link=False, sharded=False)
        disturb([torch.empty(seed + 7 * rl), *trainable(model).values()], 0.05)  # The first tensor shifts the noise.
        (start := out / stage).mkdir(parents=True)
        save_model(model, weights_to_save(model, dtype), start)
    return start


@torch.no_grad()
def error_of(adapter, base, checkpoint):
    """Return the adapter's distance from the plain export's logits, as a share of the base model's distance."""
    export_model(checkpoint, plain := adapter.with_name("plain"), text_only=True)
    merged, stock = (AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32) for folder in (plain, base))
    stock.resize_token_embeddings(rows := len(merged.get_input_embeddings().weight), mean_resizing=False)
    ids = torch.arange(rows - 20, rows)[None]  # These include the anchors.
    expected, before = merged(ids).logits, stock(ids).logits
    return (PeftModel.from_pretrained(stock, adapter)(ids).logits - expected).norm() / (before - expected).norm()


@pytest.mark.parametrize(("tied", "dtype", "limit"), [(True, torch.float32, 1e-4), (False, torch.bfloat16, 0.05)])
def test_one_adapter_holds_the_lora_of_three_sft_stages_and_of_rl(cli, tmp_path, tied, dtype, limit):
    base = make_base(tmp_path / "base", tied=tied)
    sft = tuned(base, tmp_path / "sft", dtype, lora={"rank": 2, "alpha": 4}, tokens_per_thought=2)
    final = tuned(sft, tmp_path / "rl", dtype, rl=True, lora={"rank": 3, "alpha": 3, "targets": ["v_proj"]})
    cli("export", "--model", final, "--out", out := tmp_path / "out", "--adapter", "--base", base)
    assert json.loads((out / "adapter_config.json").read_text())["r"] == 9 and error_of(out, base, final) < limit
    assert [path.name for path in out.glob("*.safetensors")] == ["adapter_model.safetensors"]
    assert not any(str(tmp_path).encode() in path.read_bytes() for path in out.iterdir())


@pytest.mark.parametrize("family", ["gpt2", "gemma3_text", "qwen3_moe", "gpt_oss"])
def test_transposed_layers_scaled_embeddings_and_stacked_experts_fit_too(tmp_path, family):
    base = (make_base if family == "gpt2" else make_architecture)(tmp_path / "base", family)
    final = tuned(base, tmp_path / "sft", lora={"rank": 2, "alpha": 2}, link="lookahead")
    export_model(final, tmp_path / "out", adapter=True, base=base)
    assert error_of(tmp_path / "out", base, final) < 1e-4


def test_the_cards_snippet_writes_our_text_mode(tmp_path, monkeypatch):
    base = make_base(tmp_path / "base")
    final = tuned(base, tmp_path / "sft", lora={"rank": 2, "alpha": 4})
    export_model(final, tmp_path / "out", adapter=True, base=base, question="Why?", system_prompt="Be brief.")
    snippet = re.search(r"```python\n(.*?)```", (tmp_path / "out" / "README.md").read_text(), re.DOTALL)[1]
    monkeypatch.chdir(tmp_path)
    exec(snippet.replace("=4096", "=20"), names := {})
    rules = Rules(text_only=True, budget=20, think_guard=False)
    prompt, text = Agent.from_pretrained(final, system_prompt="Be brief.").run("Why?", rules=rules).segments
    assert names["ids"][0].tolist() == prompt.ids + text.ids


def test_weights_that_no_adapter_can_hold_are_refused_and_a_later_base_is_accepted(cli, tmp_path):
    base, out = make_base(tmp_path / "base"), tmp_path / "out"
    full = tuned(base, tmp_path / "sft")
    final = tuned(full, tmp_path / "rl", rl=True, lora={"rank": 2, "alpha": 2})
    from_base = tuned(base, tmp_path / "direct", rl=True, lora={"rank": 2})
    for model, options, message in [
        (final, ["--base", base], "the sft run from base tuned all weights"),
        (full, ["--base", full], "no run that changed"),
        (from_base, [], "give it as --base"),
        (from_base, ["--base", make_base(tmp_path / "other", initializer_range=0.2)], "is that the base model?"),
        (from_base, ["--base", make_base(tmp_path / "deeper", num_hidden_layers=3)], "another architecture"),
        (from_base, ["--base", base, "--system-prompt", "Use <latent>."], "names an anchor"),
    ]:
        assert message in cli("export", "--model", model, "--out", out, "--adapter", *options, ok=False)
        assert not out.exists()
    assert "no effect without --adapter" in cli("export", "--model", final, "--out", out, "--base", base, ok=False)
    export_model(final, out, adapter=True, base=full)
    assert error_of(out, full, final) < 1e-4
