"""These tests cover the shipped configs, `--dry-run`, and what the Makefile installs for a config."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from transformers import Qwen3Config

from hybridlink.commands.needs import packages
from hybridlink.config.loader import load_config
from hybridlink.errors import InputError
from hybridlink.training.estimate.memory import GIB, Rank
from hybridlink.training.estimate.plan import choose_card
from hybridlink.training.estimate.rl import before_sft, plan_rl
from hybridlink.training.estimate.sft import plan_sft
from hybridlink.training.rl.config import RLConfig
from hybridlink.training.sft.config import SFTConfig
from hybridlink.training.sharding import read_deepspeed_config
from rollout.distributed.placement import plan_placement
from tests.support.tiny import ROOT

RECIPES = sorted(f"{path.parent.name}/{path.stem}" for path in ROOT.glob("configs/*/*.yaml"))
EXPERIMENTS = sorted(path for folder in ("benchmarks", "examples") for path in ROOT.glob(f"{folder}/*/[sr][fl]*.yaml"))
# Each size has its hidden size, its MLP size, its layers, its heads, and whether its embeddings are tied.
QWEN3 = {"4b": (2560, 9728, 36, 32, True), "8b": (4096, 12288, 36, 32, False), "14b": (5120, 17408, 40, 40, False)}


@pytest.fixture(autouse=True)
def in_the_checkout(monkeypatch):
    monkeypatch.chdir(ROOT)


def recipe(name, *flags):
    return load_config(SFTConfig if name.startswith("sft") else RLConfig, ROOT / "configs" / f"{name}.yaml", flags)


def without_weights(trained, folder, size):
    """Write a checkpoint's description, with the sizes of a real Qwen3."""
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


@pytest.mark.parametrize("path", EXPERIMENTS, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_every_experiments_recipe_loads(path):
    assert load_config(SFTConfig if path.stem.startswith("sft") else RLConfig, path).output.parts[0] == "runs"


def plan(config, gpus, card="h100"):
    """An SFT plan has 100 updates a stage, in which every example is as long as it may be."""
    if isinstance(config, SFTConfig):
        updates = [[config.max_length] * config.batch_size] * 100
        return plan_sft(config, dict.fromkeys(config.schedule(), updates), gpus, card)
    placement = plan_placement(config.rollout, config.learners, gpus)
    return plan_rl(config, len(placement.learners), len(placement.workers), card)


@pytest.mark.parametrize("name", [name for name in RECIPES if "qwen3" in name])
def test_the_qwen3_recipes_are_estimated_to_fit_their_gpus_with_room_to_spare(trained, tmp_path, name):
    config = recipe(name, "--model", without_weights(trained, tmp_path, name.split("-")[1]))
    gpus, card = (1, "rtx-4090") if "lora" in name else (32 if "4nodes" in name else 8, "h100")
    found = plan(config, gpus, card)
    assert found.fits and found.gpus == gpus and 0.25 < found.peak_gib / found.card.memory_gib < 0.95, str(found)


def test_the_estimate_counts_bytes_per_parameter(trained, tmp_path):
    model, parameters = without_weights(trained, tmp_path, "8b"), 8_190_735_360
    on_gpu_and_host = {"zero2": (2 + 12 / 8, 0), "zero3": (16 / 8, 0), "zero2-offload": (2, 18 / 8)}
    for zero, per_parameter in (on_gpu_and_host | {"zero3-offload": (0, 20 / 8)}).items():
        config = recipe("sft/qwen3-8b", "--model", model, "--deepspeed", f"configs/deepspeed/{zero}.json")
        rank = Rank.of(config, 8, read_deepspeed_config(config.deepspeed))
        assert (sum(rank.state().values()) / parameters, rank.offloaded() / parameters) == per_parameter


def test_hours_and_disk_follow_from_the_work(trained, tmp_path):
    flags = ["--model", without_weights(trained, tmp_path, "8b"), "--max-length", "100", "--save-every", "10"]
    config = recipe("sft/qwen3-8b", *flags)
    # Forward passes, with checkpointing: 4 in the first stage, 1 in the second and 8 in the third.
    flops = 2 * (6.946e9 * (4 + 1 + 8) + 0.622e9 * (4 + 4)) * 100 * 16 * 100
    assert plan(config, 8).seconds == pytest.approx(flops / (8 * 0.35 * 989e12), rel=0.01)
    assert plan(config, 32).seconds == plan(config, 16).seconds  # An update has only 16 examples.
    assert plan(config, 8).disk / GIB == pytest.approx((3 * 16 + 3 * 2) * 7.628, rel=0.01)


def test_a_plan_says_when_it_does_not_fit_and_why(trained, tmp_path):
    model = ["--model", without_weights(trained, tmp_path, "14b")]
    assert "DOES NOT FIT.\nTo make room" in str(plan(recipe("sft/qwen3-14b", *model), 2))
    starved = plan(recipe("rl/qwen3-14b", *model, "--rollout.vllm.gpu-memory-utilization", "0.15"), 8)
    assert not starved.fits and "raise rollout.vllm.gpu_memory_utilization" in str(starved)
    with pytest.raises(InputError, match="--card h1000: no such card is known; did you mean 'h100'"):
        choose_card("h1000")


def test_rl_is_planned_before_sft_from_the_model_that_sft_starts_with(tmp_path, monkeypatch, trained):
    monkeypatch.chdir(tmp_path)
    config, agent = before_sft(recipe("rl/qwen3-14b-4nodes"))
    assert config.model == "Qwen/Qwen3-14B-Base" and not agent.text_only
    Path("begun").mkdir()
    Path("begun/config.yaml").write_text("model: my/base")
    for model, planned in {"begun/final": "my/base", str(trained): str(trained), "no/final": "no/final"}.items():
        assert before_sft(recipe("rl/demo", "--model", model))[0].model == planned


@pytest.mark.parametrize(("stage", "expected"), [("sft", "self_conditioned: 1 updates"), ("rl", "8 problems")])
def test_a_dry_run_checks_the_data_and_needs_no_weights(cli, trained, eight, tmp_path, stage, expected):
    command = [stage, "--config", f"configs/{stage}/qwen3-8b.yaml", "--dry-run", "--output", tmp_path / "run"]
    command += ["--model", without_weights(trained, tmp_path, "8b"), "--python.requires", "[]"]
    printed = cli(*command, "--data", eight)
    assert expected in printed and "Estimated memory per device" in printed and not (tmp_path / "run").exists()
    (tmp_path / "bad.jsonl").write_text(eight.read_text() + "{\n")
    assert "bad.jsonl, line 9" in cli(*command, "--data", tmp_path / "bad.jsonl", ok=False)


def test_a_dry_run_plans_rl_for_the_machine_that_is_named_before_sft_has_run(cli, base, eight, tmp_path):
    (tmp_path / "sft").mkdir()
    (tmp_path / "sft/config.yaml").write_text(f"model: {base}")
    command = ["rl", "--model", tmp_path / "sft/final", "--data", eight, "--output", tmp_path / "rl", "--gpus", "4"]
    printed = cli(*command, "--card", "a100", "--dry-run")
    assert "4 learners" in printed and "of 79.2 GiB, on 4 x a100" in printed
    assert all(part in printed for part in ("Host RAM: ", "Disk: ", " hours", "These are estimates"))
    assert "only describe a machine to --dry-run" in cli(*command, ok=False) and not (tmp_path / "rl").exists()


def test_a_stated_cache_replaces_vllms_share_under_vllm_native(trained, tmp_path):
    flags = ["--model", without_weights(trained, tmp_path, "8b"), "--rollout.backend", "vllm_native"]
    rollouts = plan(recipe("rl/qwen3-8b", *flags, "--rollout.engine.cache-tokens", "50000"), 8).phases["rollouts"]
    assert rollouts["KV cache"] == 50_000 * 2 * 36 * 8 * 128 * 2 and "vLLM's share" not in rollouts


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

    def commands(*variables):
        command = ["make", "--dry-run", "sft", "NNODES=4", "NODE_RANK=0", "MASTER_ADDR=head", *variables]
        return subprocess.check_output(command, text=True, env={"PATH": "/usr/bin:/bin"})

    assert "pip install" in commands("VENV=none") and "hybridlink.commands.needs" in commands("VENV=none")
    own = commands(f"PYTHON={sys.executable}")
    assert "pip" not in own and "--nnodes 4 --node-rank 0 --master-addr head" in own


def test_a_recipe_lists_as_changed_only_what_the_user_chose():
    sft = SFTConfig(model="m", output="o", data="generated", link="lookahead", batch_size=6)
    assert sft.recipe("sft")["non_default"].keys() == {"data", "link", "batch_size"}
    rl = RLConfig(model="m", output="o", environment="shop.py:Shop", rules={"budget": 9}, validation={"data": "seeds"})
    assert rl.recipe("rl")["non_default"]["rules"] == {"budget": 9} and "reward" not in rl.recipe("rl")["non_default"]
