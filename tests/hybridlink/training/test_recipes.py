"""The shipped configs, `--dry-run`, and what the Makefile installs for a config."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from transformers import Qwen3Config

from hybridlink.commands.needs import packages
from hybridlink.config.loader import load_config
from hybridlink.errors import InputError
from hybridlink.training.estimate import rl_memory, training_memory
from hybridlink.training.rl.config import RLConfig
from hybridlink.training.sft.config import SFTConfig
from hybridlink.training.sharding import read_deepspeed_config
from rollout.distributed.placement import plan_placement
from tests.support.tiny import ROOT

RECIPES = sorted(f"{path.parent.name}/{path.stem}" for path in ROOT.glob("configs/*/*.yaml"))
# hidden, MLP, layers, heads, tied
QWEN3 = {"4b": (2560, 9728, 36, 32, True), "8b": (4096, 12288, 36, 32, False), "14b": (5120, 17408, 40, 40, False)}


@pytest.fixture(autouse=True)
def in_the_checkout(monkeypatch):
    monkeypatch.chdir(ROOT)


def recipe(name, *flags):
    return load_config(SFTConfig if name.startswith("sft") else RLConfig, ROOT / "configs" / f"{name}.yaml", flags)


def without_weights(trained, folder, size):
    """A checkpoint's description, with the sizes of a real Qwen3."""
    shutil.copytree(trained, folder / size, ignore=shutil.ignore_patterns("*.safetensors"))
    keys = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "tie_word_embeddings")
    sizes = dict(zip(keys, QWEN3[size], strict=True))
    Qwen3Config(vocab_size=151936, num_key_value_heads=8, head_dim=128, **sizes).save_pretrained(folder / size)
    return str(folder / size)


@pytest.mark.parametrize("name", RECIPES)
def test_every_recipe_loads_and_rl_starts_from_what_an_sft_recipe_writes(name):
    config = recipe(name)
    assert read_deepspeed_config(config.deepspeed)["zero_optimization"]["stage"] in (2, 3)
    results = {str(recipe(other).output / "final") for other in RECIPES if other.startswith("sft")}
    assert name.startswith("sft") or config.model in results


@pytest.mark.parametrize("name", [name for name in RECIPES if "qwen3" in name])
def test_the_qwen3_recipes_are_estimated_to_fit_their_gpus(trained, tmp_path, name):
    config = recipe(name, "--model", without_weights(trained, tmp_path, name.split("-")[1]))
    gpus, gibibytes = (1, 22) if "lora" in name else (32 if "4nodes" in name else 8, 76)
    if name.startswith("sft"):
        estimate = training_memory(config, gpus, 2 * config.max_length)
    else:
        assert sum(plan_placement(config, gpus).bundles) == gpus
        estimate = rl_memory(config, gpus)
    assert gibibytes / 3 < estimate.gibibytes < gibibytes, str(estimate)


def test_the_estimate_counts_bytes_per_parameter(trained, tmp_path):
    model, parameters = without_weights(trained, tmp_path, "8b"), 8_190_735_360
    for zero, per_parameter in {"zero2": 2 + 16 / 8, "zero3": 18 / 8, "zero2-offload": 2, "zero3-offload": 0}.items():
        config = recipe("sft/qwen3-8b", "--model", model, "--deepspeed", f"configs/deepspeed/{zero}.json")
        parts = training_memory(config, 8, 1).parts
        assert parts["weights"] + parts["gradients"] + parts["optimizer"] == per_parameter * parameters


@pytest.mark.parametrize(("stage", "expected"), [("sft", "self_conditioned: 1 updates"), ("rl", "8 problems")])
def test_a_dry_run_checks_the_data_and_needs_no_weights(cli, trained, eight, tmp_path, stage, expected):
    command = [stage, "--config", f"configs/{stage}/qwen3-8b.yaml", "--dry-run", "--output", tmp_path / "run"]
    command += ["--model", without_weights(trained, tmp_path, "8b"), "--python.requires", "[]"]
    printed = cli(*command, "--data", eight)
    assert expected in printed and "Estimated memory per device" in printed and not (tmp_path / "run").exists()
    (tmp_path / "bad.jsonl").write_text(eight.read_text() + "{\n")
    assert "bad.jsonl, line 9" in cli(*command, "--data", tmp_path / "bad.jsonl", ok=False)


def test_shipped_recipes_are_found_from_any_folder_and_a_file_there_comes_first(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine.yaml").write_text("extends: configs/sft/qwen3-14b.yaml\nseed: 1")
    mine = load_config(SFTConfig, Path("mine.yaml"))
    assert mine == load_config(SFTConfig, Path("configs/sft/qwen3-14b.yaml"), ["--seed", "1"])
    assert read_deepspeed_config(mine.deepspeed)["zero_optimization"]["stage"] == 3
    mine.deepspeed.parent.mkdir(parents=True)
    mine.deepspeed.write_text('{"zero_optimization": {"stage": 1}}')
    assert read_deepspeed_config(mine.deepspeed)["zero_optimization"]["stage"] == 1
    with pytest.raises(InputError, match=r"did you mean 'configs/sft/demo\.yaml'"):
        load_config(SFTConfig, Path("configs/sft/demos.yaml"))


def test_make_installs_what_a_config_needs_and_nothing_into_the_users_python():
    assert packages(recipe("sft/demo"), has_gpus=True) == packages(recipe("rl/demo"), has_gpus=False) == []
    assert packages(recipe("sft/qwen3-8b"), has_gpus=True) == ["tensorboard", "deepspeed"]
    assert packages(recipe("rl/qwen3-8b"), has_gpus=True) == ["tensorboard", "deepspeed", "vllm"]

    def plan(*variables):
        command = ["make", "--dry-run", "sft", "NNODES=4", "NODE_RANK=0", "MASTER_ADDR=head", *variables]
        return subprocess.check_output(command, text=True, env={"PATH": "/usr/bin:/bin"})

    assert "pip install" in plan("VENV=none") and "hybridlink.needs" in plan("VENV=none")
    own = plan(f"PYTHON={sys.executable}")
    assert "pip" not in own and "--nnodes 4 --node-rank 0 --master-addr head" in own
