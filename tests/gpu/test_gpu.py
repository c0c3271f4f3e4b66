"""These tests cover CUDA, bf16, NCCL and the official vLLM, on up to two GPUs. The CPU's fp32 is the reference."""

import importlib.util
import json
import os
import subprocess
import sys

import pytest
import torch

import train_sft
from tests.support.ranks import LORA, sft_settings, sharding
from tests.support.tiny import final_weights, hybridlink, read_lines, rl_settings, write_config
from tests.support.vllm import run_comparison

pytestmark = [pytest.mark.gpu, pytest.mark.slow, pytest.mark.usefixtures("gpus")]
GPU = {"CUDA_VISIBLE_DEVICES": os.environ["TEST_GPUS"], "NCCL_SOCKET_IFNAME": "lo", "NCCL_DEBUG": "VERSION"}


@pytest.fixture(scope="module")
def gpus():
    count = [sys.executable, "-c", "import torch; print(torch.cuda.device_count())"]
    return min(2, int(subprocess.check_output(count, env=os.environ | GPU))) or pytest.skip("no CUDA device")


def needs(package):
    return pytest.mark.skipif(not importlib.util.find_spec(package), reason=f"no {package}")


def test_gpu_generation_in_bf16_gives_the_cpus_episodes(cli, trained, eight, tmp_path):
    command = ["eval", "--model", trained, "--task", "math", "--data", eight, "--out"]
    cli(*command, tmp_path / "cpu")
    hybridlink(*command, tmp_path / "gpu", "--backend", "hf", env=GPU)
    (result,) = json.loads((tmp_path / "gpu" / "summary.json").read_text())["results"]
    assert (result["device"], result["dtype"], result["accuracy"]) == ("cuda:0", "bfloat16", 1)
    assert read_lines(tmp_path / "gpu" / "episodes.jsonl") == read_lines(tmp_path / "cpu" / "episodes.jsonl")


@pytest.mark.parametrize("lora", [None, LORA], ids=["full", "lora"])
@pytest.mark.parametrize("zero", [None, *(pytest.param(name, marks=needs("deepspeed")) for name in ("zero2", "zero3"))])
def test_gpu_sft_in_bf16_follows_the_cpus_losses(base, eight, tmp_path, gpus, zero, lora):
    train_sft.train(sft_settings(base, eight, tmp_path, "cpu", lora=lora))
    config = sft_settings(base, eight, tmp_path, "gpu", lora=lora, deepspeed=zero and sharding(tmp_path, zero))
    command = ["sft", "--config", write_config(tmp_path / "sft.yaml", config), "--gradient-checkpointing"]
    done = hybridlink(*command, "--nproc", gpus, env=GPU)
    assert gpus == 1 or "NCCL version" in done.stdout + done.stderr
    ours, theirs = (
        [row.get("loss", row.get("eval_loss")) for row in read_lines(tmp_path / name / "metrics.jsonl")]
        for name in ("gpu", "cpu")
    )
    assert ours == pytest.approx(theirs, rel=0.05)
    assert {value.dtype for value in final_weights(config.output).values()} == {torch.bfloat16}


@needs("deepspeed")
@pytest.mark.parametrize(
    "backend", ["hf", *(pytest.param(name, marks=needs("vllm")) for name in ("vllm", "vllm_native"))]
)
def test_gpu_rl_shares_devices_and_keeps_sampler_and_learner_together(trained, eight, tmp_path, gpus, backend):
    more = {"deepspeed": sharding(tmp_path, "zero3"), "learners": gpus, "rollout": {"backend": backend}}
    config = rl_settings(trained, eight, tmp_path / "run", steps=3, lr=1e-3, **more)
    hybridlink("rl", "--config", write_config(tmp_path / "rl.yaml", config), env=GPU)
    rows = read_lines(config.output / "metrics.jsonl")
    assert len(rows) == 3 and all(row["updates"] and row["logprob_gap"] < 0.05 for row in rows)


@needs("vllm")
@pytest.mark.parametrize("backend", ["vllm", "vllm_native"])
@pytest.mark.parametrize("checkpoint", ["trained", "lookahead"])
def test_gpu_vllm_agrees_with_hf_before_and_after_an_update(request, gpus, backend, checkpoint):
    printed = run_comparison("vllm_comparison", request.getfixturevalue(checkpoint), backend, gpus, env=GPU)
    assert "asynchronous scheduling" in printed and "runs eagerly" not in printed
