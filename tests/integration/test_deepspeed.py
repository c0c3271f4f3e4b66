"""Two real ranks agree with one process. On a machine without GPUs they are CPU ranks."""

import functools
import importlib.util
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import train_rl
import train_sft
from hybridlink.errors import InputError
from hybridlink.model.checkpoint import load_model
from tests.support import in_process
from tests.support.forks import sft_on_ranks
from tests.support.ranks import LORA, sft_settings, sharding
from tests.support.sft import STAGES, terminated
from tests.support.tiny import (
    EIGHT,
    ROOT,
    assert_same_training,
    free_port,
    gold,
    hybridlink,
    kill_when,
    make_base,
    read_lines,
    rl_settings,
    write_config,
)

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="no DeepSpeed")]

CASES = [
    ("zero2", None),
    ("zero2", LORA),
    ("zero3", None),
    ("zero3", LORA),
    ("zero2-offload", None),
    ("zero3-offload", LORA),
]
IDS = [f"{name}-{'lora' if lora else 'full'}" for name, lora in CASES]


@pytest.mark.parametrize(("name", "lora"), [*CASES, (None, None)], ids=[*IDS, "ddp"])
def test_deepspeed_sft_matches_one_process(trained, eight, tmp_path, name, lora):
    train_sft.train(sft_settings(trained, eight, tmp_path, "one", lora=lora, micro_batch_size=3))
    zero = name and sharding(tmp_path, name)
    config = sft_settings(trained, eight, tmp_path, "two", lora=lora, deepspeed=zero, gradient_checkpointing=True)
    sft_on_ranks(config, 2)
    assert_same_training(tmp_path / "two", tmp_path / "one", trained)
    models = [load_model(tmp_path / run, "cpu") for run in ("one", "two")]
    layout = models[0].lay_out([gold(models[0], EIGHT[0])])
    logits = [model.head.logits(model.hidden(model.embed(layout.ids), layout.lengths)) for model in models]
    torch.testing.assert_close(*logits, atol=2e-2, rtol=0)


@pytest.mark.parametrize(
    ("name", "lora"), [("zero3", LORA), ("zero2", None), (None, None)], ids=["zero3", "zero2", "ddp"]
)
def test_deepspeed_lookahead_sft_matches_one_process(lookahead, eight, tmp_path, name, lora):
    stages = {stage: {"epochs": 1, "lr": 1e-3} for stage in STAGES}
    more = {"link": "lookahead", "tokens_per_thought": 4, "text_share": 0.3, "lora": lora, "stages": stages}
    train_sft.train(sft_settings(lookahead, eight, tmp_path, "one", **more))
    config = sft_settings(lookahead, eight, tmp_path, "two", deepspeed=name and sharding(tmp_path, name), **more)
    sft_on_ranks(config, 2)
    assert_same_training(tmp_path / "two", tmp_path / "one", lookahead)


def test_zero3_ranks_stay_in_step_on_a_model_without_packed_attention(eight, tmp_path):
    """Of an update's three rows, one rank has two in its pass and the other one."""
    base, more = make_base(tmp_path / "base", "bloom", spare_rows=4), {"micro_batch_size": 2, "validation": None}
    train_sft.train(sft_settings(base, eight, tmp_path, "one", **more))
    config = sft_settings(base, eight, tmp_path, "two", deepspeed=sharding(tmp_path, "zero3"), **more)
    sft_on_ranks(config, 2)
    assert_same_training(tmp_path / "two", tmp_path / "one", base)


@pytest.mark.parametrize(("name", "lora"), [("zero3", LORA), ("zero2", None)], ids=["zero3-lora", "zero2-full"])
def test_deepspeed_sft_resumes_after_sigterm_and_after_kill_on_other_ranks(trained, eight, tmp_path, name, lora):
    train_sft.train(sft_settings(trained, eight, tmp_path, "one", epochs=6, lora=lora))
    more = {"lora": lora, "deepspeed": sharding(tmp_path, name), "save_every": 2, "keep_last": 99}
    config = sft_settings(trained, eight, tmp_path, "two", epochs=6, **more)
    command = ["sft", "--config", write_config(tmp_path / "two.yaml", config), "--nproc"]
    checkpoints = config.output / "checkpoints"
    # Slurm signals every process; others signal only the launcher.
    output = kill_when(checkpoints / "format_activation-2", *command, 2, how=signal.SIGTERM, whole_tree=not lora)
    assert "stopped on request in format_activation" in output
    with pytest.raises(InputError, match="cannot be resumed with no DeepSpeed"):
        train_sft.train(config.model_copy(update={"deepspeed": None}))
    assert "Resuming from" in kill_when(checkpoints / "self_conditioned-2", *command, 2, whole_tree=True)
    assert "Converting the optimizer state" in hybridlink(*command, 1, "--micro-batch-tokens", 300).stderr
    assert_same_training(config.output, tmp_path / "one", trained)
    assert not [*checkpoints.iterdir()]


@pytest.mark.parametrize(("name", "lora"), [("zero3", LORA), ("zero2", None)], ids=["zero3-lora", "zero2-full"])
def test_sft_that_began_on_one_rank_without_deepspeed_goes_on_with_two(trained, eight, tmp_path, name, lora):
    train_sft.train(sft_settings(trained, eight, tmp_path, "one", epochs=2, lora=lora))
    config = sft_settings(trained, eight, tmp_path, "two", epochs=2, lora=lora, deepspeed=sharding(tmp_path, name))
    terminated(config, "self_conditioned", 2)
    assert (config.output / "checkpoints/self_conditioned-2/state/optimizer.pt").exists()
    assert "Resuming from" in sft_on_ranks(config, 2)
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
    sizes = {"prompts_per_step": 4, "group_size": 3, "minibatches": 4, "micro_batch_tokens": 1, "lora": LORA, "kl": 0.1}
    return rl_settings(
        trained, eight, output, validation={"data": str(eight), "rules": {"budget": 80}}, **sizes | changes
    )


def test_deepspeed_rl_matches_one_process(trained, eight, tmp_path, monkeypatch):
    """The weight sync gathers ZeRO-3's offloaded shards. test_sharded_learner.py compares the other configs."""
    more = {"deepspeed": sharding(tmp_path, "zero3-offload"), "learners": 2, "rollout": {"workers": 1}}
    train_rl.train(rl_case(trained, eight, tmp_path / "two", gradient_checkpointing=True, **more))
    assert all(row["updates"] for row in read_lines(tmp_path / "two" / "metrics.jsonl") if row["step"])
    monkeypatch.setattr("rollout.distributed.cluster.connect", in_process.connect)
    train_rl.train(rl_case(trained, eight, tmp_path / "one"))
    assert_same_training(tmp_path / "two", tmp_path / "one", trained)
