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


def evaluated_on_both(cli, checkpoint, eight, folder, *options):
    """Return the GPU's results, and its episodes and the CPU's."""
    command = ["eval", "--model", checkpoint, "--task", "math", "--data", eight, *options, "--out"]
    cli(*command, folder / "cpu")
    hybridlink(*command, folder / "gpu", "--backend", "hf", env=GPU)
    results = json.loads((folder / "gpu" / "summary.json").read_text())["results"]
    assert {(own["device"], own["dtype"], own["accuracy"]) for own in results} == {("cuda:0", "bfloat16", 1)}
    return results, *(read_lines(folder / name / "episodes.jsonl") for name in ("gpu", "cpu"))


def losses(run):
    return [row.get("loss", row.get("eval_loss")) for row in read_lines(run / "metrics.jsonl")]


def test_gpu_generation_in_bf16_gives_the_cpus_episodes(cli, trained, eight, tmp_path):
    _, ours, theirs = evaluated_on_both(cli, trained, eight, tmp_path)
    assert ours == theirs


def test_gpu_drafts_and_merged_thoughts_give_the_cpus_answers_in_fewer_passes(cli, lookahead, eight, tmp_path):
    """Rounding may cut a thought into other chunks, so only text is compared word for word."""
    options = ["--method", "text,ngram,verified,hybrid"]
    (text, _, verified, hybrid), *sides = evaluated_on_both(cli, lookahead, eight, tmp_path, *options)
    ours, theirs = ([row["output"] for row in rows if row["method"] != "hybrid"] for rows in sides)
    assert ours == theirs and len(ours) == 24
    assert max(verified["forward_passes"], hybrid["forward_passes"]) < text["forward_passes"]
    assert hybrid["kv_positions"] < text["kv_positions"]


@pytest.mark.parametrize("lora", [None, LORA], ids=["full", "lora"])
def test_gpu_lookahead_sft_in_bf16_follows_the_cpus_losses(base, eight, tmp_path, gpus, lora):
    link = {"link": "lookahead", "lookahead": {"width": 64, "layers": 1}, "tokens_per_thought": 4, "lora": lora}
    train_sft.train(sft_settings(base, eight, tmp_path, "cpu", **link))
    config = sft_settings(base, eight, tmp_path, "gpu", **link)
    hybridlink("sft", "--config", write_config(tmp_path / "sft.yaml", config), "--nproc", gpus, env=GPU)
    assert losses(tmp_path / "gpu") == pytest.approx(losses(tmp_path / "cpu"), rel=0.05)


@pytest.mark.parametrize("lora", [None, LORA], ids=["full", "lora"])
@pytest.mark.parametrize("zero", [None, *(pytest.param(name, marks=needs("deepspeed")) for name in ("zero2", "zero3"))])
def test_gpu_sft_in_bf16_follows_the_cpus_losses(base, eight, tmp_path, gpus, zero, lora):
    train_sft.train(sft_settings(base, eight, tmp_path, "cpu", lora=lora))
    config = sft_settings(base, eight, tmp_path, "gpu", lora=lora, deepspeed=zero and sharding(tmp_path, zero))
    command = ["sft", "--config", write_config(tmp_path / "sft.yaml", config), "--gradient-checkpointing"]
    done = hybridlink(*command, "--nproc", gpus, env=GPU)
    assert gpus == 1 or "NCCL version" in done.stdout + done.stderr
    assert losses(tmp_path / "gpu") == pytest.approx(losses(tmp_path / "cpu"), rel=0.05)
    assert {value.dtype for value in final_weights(config.output).values()} == {torch.bfloat16}


@needs("deepspeed")
@pytest.mark.parametrize(
    "backend", ["hf", *(pytest.param(name, marks=needs("vllm")) for name in ("vllm", "vllm_native"))]
)
@pytest.mark.parametrize("checkpoint", ["trained", "lookahead"])
def test_gpu_rl_shares_devices_and_keeps_sampler_and_learner_together(
    request, eight, tmp_path, gpus, backend, checkpoint
):
    more = {"deepspeed": sharding(tmp_path, "zero3"), "learners": gpus, "rollout": {"backend": backend}}
    config = rl_settings(request.getfixturevalue(checkpoint), eight, tmp_path / "run", steps=3, lr=1e-3, **more)
    hybridlink("rl", "--config", write_config(tmp_path / "rl.yaml", config), env=GPU)
    rows = read_lines(config.output / "metrics.jsonl")
    assert len(rows) == 3 and all(row["updates"] and row["logprob_gap"] < 0.05 for row in rows)


@needs("vllm")
@pytest.mark.parametrize("backend", ["vllm", "vllm_native"])
@pytest.mark.parametrize("checkpoint", ["trained", "lookahead"])
def test_gpu_vllm_agrees_with_hf_before_and_after_an_update(request, gpus, backend, checkpoint):
    printed = run_comparison("vllm_comparison", request.getfixturevalue(checkpoint), backend, gpus, env=GPU)
    assert "asynchronous scheduling" in printed and "runs eagerly" not in printed
