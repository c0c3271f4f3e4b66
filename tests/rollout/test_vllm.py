"""Both back ends on a real, unpatched vLLM, against plain transformers and the HF back end."""

import shutil
from importlib import metadata
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support import vllm_v2
from tests.support.tiny import hybridlink, read_lines, rl_settings, write_config
from tests.support.vllm import CPU_BUILD, compare_back_ends, needs_vllm, run_comparison

V1, V2 = "V1 model runner, synchronous scheduling", "V2 model runner, asynchronous scheduling"
FELL_BACK = "failed its check at start-up, so V1 is used"


@pytest.mark.slow
@needs_vllm
@pytest.mark.parametrize(
    ("backend", "runner", "devices"), [("vllm", V2, 2), ("vllm_native", V2, 2), ("vllm", V1, 1), ("vllm_native", V1, 2)]
)
def test_vllm_and_hf_give_the_same_episodes_before_and_after_an_update(
    trained, eight, tmp_path, backend, runner, devices
):
    config = rl_settings(trained, eight, tmp_path, rollout={"backend": backend, "vllm": {"tensor_parallel": devices}})
    printed = compare_back_ends(config, tmp_path, CPU_BUILD | (vllm_v2.install(tmp_path) if runner == V2 else {}))
    assert runner in printed and "through main memory" not in printed


@pytest.fixture(scope="module")
def padded(trained, tmp_path_factory):
    """Like gpt-oss, it has more spare rows than vLLM takes logit biases. Each would beat the token that it copies."""
    folder = shutil.copytree(trained, tmp_path_factory.mktemp("padded") / "model")
    backbone = AutoModelForCausalLM.from_pretrained(trained)
    rows = backbone.get_input_embeddings().weight.detach().clone()
    table = backbone.resize_token_embeddings(5 * len(rows), mean_resizing=False)
    table.weight.data[len(rows) :] = torch.cat([2 * rows] * 4)
    assert 4 * len(rows) > 1024
    backbone.save_pretrained(folder)
    return folder


@pytest.mark.slow
@needs_vllm
def test_native_vllm_stays_right_under_every_setting_and_short_of_memory(padded, tmp_path):
    assert V2 in run_comparison("vllm_pressure", padded, CPU_BUILD | vllm_v2.install(tmp_path))


@pytest.mark.slow
@needs_vllm
def test_native_vllm_falls_back_to_the_v1_runner_when_v2_fails(padded, tmp_path):
    printed = run_comparison("vllm_pressure", padded, CPU_BUILD | vllm_v2.install(tmp_path) | {"LOSE_LATENTS": "1"})
    assert FELL_BACK in printed and "off that from a prefill" in printed and V1 in printed


@pytest.mark.slow
@needs_vllm
@pytest.mark.parametrize("backend", ["vllm", "vllm_native"])
def test_vllm_rl_keeps_sampler_and_learner_together(trained, eight, tmp_path, backend):
    config = rl_settings(trained, eight, tmp_path / "run", steps=3, lr=1e-3, rollout={"backend": backend})
    hybridlink("rl", "--config", write_config(tmp_path / "rl.yaml", config), env=CPU_BUILD)
    rows = read_lines(config.output / "metrics.jsonl")
    assert len(rows) == 3 and all(row["updates"] and row["latent_steps"] and row["logprob_gap"] < 1e-3 for row in rows)


@pytest.mark.parametrize(
    ("backend", "versions", "message"),
    [
        ("vllm", [], "needs vLLM 0.32 or later, and it is not installed"),
        ("vllm", ["0.11.2"], "needs vLLM 0.32 or later, and 0.11.2 is installed"),
        ("vllm_native", ["0.33.0"], "needs vLLM 0.32.x, and 0.33.0 is installed"),
    ],
)
def test_an_untested_vllm_is_refused_early(cli, trained, eight, tmp_path, monkeypatch, backend, versions, message):
    monkeypatch.setattr(metadata, "distributions", lambda name: [SimpleNamespace(version=one) for one in versions])
    error = cli(
        "rl", "--model", trained, "--data", eight, "--output", tmp_path / "run", "--rollout.backend", backend, ok=False
    )
    assert message in error and not (tmp_path / "run").exists()


def test_native_vllm_refuses_latent_mas(cli, trained):
    flags = ["--task", "generated", "--backend=vllm_native", "--method", "latent_mas"]
    assert "use vllm" in cli("eval", "--model", trained, *flags, ok=False)
