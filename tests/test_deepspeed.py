"""Two real ranks against one process. On a machine without GPUs they are CPU ranks."""

import functools
import importlib.util
import json
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from tiny import (
    EIGHT,
    ROOT,
    assert_same_training,
    free_port,
    gold,
    hybridlink,
    kill_when,
    read_lines,
    rl_settings,
    write_config,
    write_rows,
)

import train_rl
import train_sft
from hybridlink.model.checkpoint import load_model
from hybridlink.sft.config import SFTConfig

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="no DeepSpeed")]

LORA = {"rank": 2}
CASES = [
    ("zero2", None),
    ("zero2", LORA),
    ("zero3", None),
    ("zero3", LORA),
    ("zero2-offload", None),
    ("zero3-offload", LORA),
]
IDS = [f"{name}-{'lora' if lora else 'full'}" for name, lora in CASES]
# A row with three turns, rows with no span, and a last batch too small to give each rank a row.
UNEVEN = [{"turns": EIGHT[:3]}, *[{"question": "Q", "rounds": [{"assistant": "7"}]}] * 2, *EIGHT[3:7]]


def sharding(folder, name):
    """The shipped config, but with even the tiny model's parameters sharded."""
    config = json.loads((ROOT / "configs" / "deepspeed" / f"{name}.json").read_text())
    config["zero_optimization"] |= {key: 5000 for key in config["zero_optimization"] if key.endswith("bucket_size")}
    if "zero3" in name:
        config["zero_optimization"]["stage3_param_persistence_threshold"] = 0
    (folder / "zero.json").write_text(json.dumps(config))
    return folder / "zero.json"


def sft_settings(start, eight, folder, name, epochs=1, **changes):
    stage = {"epochs": epochs, "lr": 1e-3}
    stages = {"format_activation": stage, "hybridlink_activation": stage, "self_conditioned": stage}
    data = write_rows(folder / "uneven.jsonl", UNEVEN)
    validation = {"data": {"path": str(eight), "limit": 3}, "every": 99, "rules": {"budget": 80}}
    values = {"model": str(start), "data": str(data), "output": folder / name, "validation": validation}
    values["span"] = {"min_steps": 2}
    return SFTConfig(**values | {"system_prompt": "Be brief.", "batch_size": 3, "stages": stages} | changes)


@pytest.mark.parametrize(("name", "lora"), [*CASES, (None, None)], ids=[*IDS, "ddp"])
def test_deepspeed_sft_matches_one_process(trained, eight, tmp_path, name, lora):
    train_sft.train(sft_settings(trained, eight, tmp_path, "one", lora=lora, micro_batch_size=3))
    zero = name and sharding(tmp_path, name)
    config = sft_settings(trained, eight, tmp_path, "two", lora=lora, deepspeed=zero, gradient_checkpointing=True)
    hybridlink("sft", "--config", write_config(tmp_path / "two.yaml", config), "--nproc", 2)
    assert_same_training(tmp_path / "two", tmp_path / "one", trained)
    models = [load_model(tmp_path / run, "cpu") for run in ("one", "two")]
    layout = models[0].lay_out([gold(models[0], EIGHT[0])])
    logits = [model.head.logits(model.hidden(model.embed(layout.ids), layout.lengths)) for model in models]
    torch.testing.assert_close(*logits, atol=2e-2, rtol=0)


def test_deepspeed_dense_sft_matches_one_process(dense, eight, tmp_path):
    more = {"tokens_per_thought": 3, "text_share": 0.3, "lora": LORA}
    train_sft.train(sft_settings(dense, eight, tmp_path, "one", **more))
    config = sft_settings(dense, eight, tmp_path, "two", deepspeed=sharding(tmp_path, "zero3"), **more)
    hybridlink("sft", "--config", write_config(tmp_path / "two.yaml", config), "--nproc", 2)
    assert_same_training(tmp_path / "two", tmp_path / "one", dense)


def test_deepspeed_sft_resumes_after_sigterm_and_after_kill(trained, eight, tmp_path):
    train_sft.train(sft_settings(trained, eight, tmp_path, "one", epochs=6, lora=LORA))
    more = {"lora": LORA, "deepspeed": sharding(tmp_path, "zero3"), "save_every": 2, "keep_last": 99}
    config = sft_settings(trained, eight, tmp_path, "two", epochs=6, **more)
    command = ["sft", "--config", write_config(tmp_path / "two.yaml", config), "--nproc", 2]
    checkpoints = config.output / "checkpoints"
    assert "stopped on request in format_activation" in kill_when(
        checkpoints / "format_activation-2", *command, how=signal.SIGTERM
    )
    assert "cannot be resumed by 1" in hybridlink(*command[:-1], 1, ok=False).stderr
    assert "Resuming from" in kill_when(checkpoints / "self_conditioned-2", *command, whole_tree=True)
    assert "Resuming from" in hybridlink(*command).stderr
    assert_same_training(config.output, tmp_path / "one", trained)


def test_deepspeed_sft_on_two_nodes_through_make(trained, eight, tmp_path):
    train_sft.train(sft_settings(trained, eight, tmp_path, "one"))
    config = sft_settings(trained, eight, tmp_path, "two", deepspeed=sharding(tmp_path, "zero2"))
    command = ["make", "sft", f"PYTHON={sys.executable}", f"CONFIG={write_config(tmp_path / 'two.yaml', config)}"]
    command += ["NPROC=1", "NNODES=2", "MASTER_ADDR=127.0.0.1", f"MASTER_PORT={free_port()}"]
    with ThreadPoolExecutor() as pool:
        run = functools.partial(subprocess.run, cwd=ROOT, capture_output=True, text=True, timeout=600)
        nodes = [*pool.map(run, [[*command, f"NODE_RANK={rank}"] for rank in (0, 1)])]
    assert [node.returncode for node in nodes] == [0, 0], [node.stderr[-3000:] for node in nodes]
    assert_same_training(config.output, tmp_path / "one", trained)


def rl_case(trained, eight, output, **changes):
    # Three episodes in an update, one to a pass: one rank has two, the other one and a filler.
    sizes = {"prompts_per_step": 4, "group_size": 3, "minibatches": 4, "micro_batch_tokens": 1}
    return rl_settings(
        trained, eight, output, validation={"data": str(eight), "rules": {"budget": 80}}, **sizes | changes
    )


@pytest.fixture(scope="module")
def one_learner(trained, eight, tmp_path_factory, local_ray):
    runs = {}

    def run(lora):
        if bool(lora) not in runs:
            runs[bool(lora)] = tmp_path_factory.mktemp("one")
            train_rl.train(rl_case(trained, eight, runs[bool(lora)], lora=lora, kl=0.1 * bool(lora)))
        return runs[bool(lora)]

    return run


@pytest.mark.parametrize(("name", "lora"), CASES, ids=IDS)
def test_deepspeed_rl_matches_one_process(trained, eight, tmp_path, one_learner, name, lora):
    more = {
        "deepspeed": sharding(tmp_path, name),
        "learners": 2,
        "gradient_checkpointing": True,
        "rollout": {"workers": 1},
    }
    train_rl.train(rl_case(trained, eight, tmp_path / "two", lora=lora, kl=0.1 * bool(lora), **more))
    assert all(row["updates"] for row in read_lines(tmp_path / "two" / "metrics.jsonl"))
    assert_same_training(tmp_path / "two", one_learner(lora), trained)
