"""Both back ends on a real, unpatched vLLM, against the HF back end."""

from importlib import metadata
from types import SimpleNamespace

import pytest

from tests.support.tiny import hybridlink, read_lines, rl_settings, write_config
from tests.support.vllm import CPU_BUILD, compare_back_ends, needs_vllm, run_comparison


@pytest.mark.slow
@needs_vllm
@pytest.mark.parametrize(("backend", "devices"), [("vllm", 1), ("vllm", 2), ("vllm_native", 1)])
def test_vllm_and_hf_give_the_same_episodes_before_and_after_an_update(trained, eight, tmp_path, backend, devices):
    rollout = {"backend": backend, "vllm": {"tensor_parallel": devices}}
    compare_back_ends(rl_settings(trained, eight, tmp_path, rollout=rollout), tmp_path, CPU_BUILD)


@pytest.mark.slow
@needs_vllm
def test_native_vllm_stays_right_under_preemption_and_chunked_prefill(trained):
    run_comparison("vllm_pressure", trained, CPU_BUILD)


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


@pytest.mark.parametrize(
    ("flags", "message"), [(["--vllm.tensor-parallel", "2"], "on one GPU"), (["--method", "latent_mas"], "use vllm")]
)
def test_native_vllm_refuses_what_it_cannot_do(cli, trained, flags, message):
    assert message in cli("eval", "--model", trained, "--task", "generated", "--backend=vllm_native", *flags, ok=False)
