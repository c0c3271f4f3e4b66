"""The models of `make gpu-check` follow their script, its checks can fail, and a failure never looks like success."""

import json
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from benchmarks.gpu_check import lookahead, training
from benchmarks.gpu_check.agreement import deviation, rounding_bounds
from benchmarks.gpu_check.generation import decode_bytes, prompts, requests
from benchmarks.gpu_check.models import make_config, make_cycle_model, make_model, make_tokenizer
from benchmarks.gpu_check.part import Part
from benchmarks.gpu_check.scale import FULL, SMALL, Workload
from benchmarks.gpu_check.summary import report
from hybridlink.config.generation import Rules, Sampling
from hybridlink.episode import Prompt, Text, Thought
from hybridlink.model.agent_config import AgentConfig
from hybridlink.model.hybrid import HybridModel
from rollout.engine.sequence import Request
from rollout.episode import generate
from rollout.loading import make_engine
from tests.support.tiny import ROOT

CPU = torch.device("cpu")


def countdown(shape, dtype, workload, temperature):
    backbone, link = make_model(shape, CPU, dtype)
    engine = make_engine(HybridModel(backbone, make_tokenizer(shape), link, AgentConfig()))
    return generate(engine, requests(prompts(workload, shape, 0), workload.passes, shape, temperature))


def test_text_and_latent_stretches_of_20_to_60_steps_take_turns():
    shape = replace(SMALL.generating, stretch=FULL.generating.stretch)
    episodes = countdown(shape, torch.float32, Workload(8, 4, (4, 4), 200), temperature=1)
    assert {(episode.forward_passes, episode.end) for episode in episodes} == {(200, "budget")}
    whole = [segment for episode in episodes for segment in episode.segments[2:-1]]
    for lengths in (
        {len(segment.ids) for segment in whole if isinstance(segment, Text)},
        {segment.steps for segment in whole if isinstance(segment, Thought)},
    ):
        assert len(lengths) > 4 and min(lengths) >= 20 and max(lengths) <= 60


def test_the_cycle_model_merges_two_tokens_a_step_and_its_check_can_fail():
    shape = SMALL.training
    batch = lookahead.prompts(Workload(8, 32, (16, 16), 0), shape, 0)
    rules, think = Rules(budget=40, loop_window=0), shape.id_of("<think>")
    asked = [
        Request(Prompt([*ids, think], "", opens_think=True), rules, Sampling(temperature=1), seed)
        for seed, ids in enumerate(batch)
    ]
    episodes = generate(make_engine(make_cycle_model(shape, CPU, torch.float32)), asked)
    assert all(lookahead.follows_the_cycle(episode, shape) and episode.latent_steps == 39 for episode in episodes)
    assert {episode.merged_tokens for episode in episodes} == {2 * 39}
    del episodes[0].segments[-1].ids[5]
    assert not lookahead.follows_the_cycle(episodes[0], shape)


def test_in_bf16_right_episodes_pass_and_stale_weights_or_a_wrong_context_fail():
    shape = replace(SMALL.generating, layers=8)
    bounds = rounding_bounds(*make_model(shape, CPU, torch.bfloat16), shape)
    episodes = countdown(shape, torch.bfloat16, Workload(2, 20, (2, 20), 30), temperature=0)

    def found(episodes, updated=False):
        return deviation(*make_model(shape, CPU, torch.bfloat16, updated), episodes, shape.id_of("</latent>"))

    assert found(episodes).within(bounds) and bounds.margin < 1
    assert all(value > bound for value, bound in zip(found(episodes, updated=True), bounds, strict=True))
    for episode in episodes:  # The first page of the cache seems to have been another sequence's.
        episode.segments[0] = Prompt([*shape.word_ids[:16], *episode.segments[0].ids[16:]], "")
    assert not found(episodes).within(bounds)


def test_the_full_sizes_are_qwen3s_and_the_uneven_workload_spans_500_to_5000_positions():
    one_step = Workload(1, 0, (0, 0), 2)
    assert decode_bytes(one_step, FULL.generating, 2) == pytest.approx(2 * 4.022e9, rel=1e-3)
    assert decode_bytes(one_step, FULL.training, 2) == pytest.approx(2 * 1.721e9, rel=1e-3)
    sixty_four = replace(FULL.workloads["64"], passes=2)
    assert decode_bytes(sixty_four, FULL.generating, 2) == pytest.approx(2 * 4.022e9 + 64 * 513 * 147_456, rel=1e-3)
    uneven = FULL.workloads["uneven"]
    lengths = [uneven.shared + own for own in uneven.own_lengths()]
    assert len(lengths) == 48 and 500 <= min(lengths) < 600 and 4500 < max(lengths) + uneven.passes <= 5000
    for workload in FULL.workloads.values():  # No back end may be timed while it evicts.
        assert sum(own + workload.passes + 64 for own in workload.own_lengths()) < FULL.cache_tokens


@pytest.mark.parametrize("name", ["sft", "rl", "sync"])
def test_the_full_training_parts_are_estimated_to_fit_an_h100(tmp_path, name):
    part = Part(name, tmp_path, small=False, backend="vllm")
    for model in ("generating", "training"):
        make_config(getattr(FULL, model)).save_pretrained(part.model(model))
        make_tokenizer(SMALL.training).save_pretrained(part.model(model))
    plan = training.plan(getattr(training, f"{name}_config")(part), FULL)
    assert plan.fits and plan.peak_gib < 72 and plan.disk < 36 * 2**30, str(plan)


def test_the_summary_merges_the_parts_of_one_device_and_leaves_nothing_unmeasured_as_met(tmp_path):
    def record(name, speeds=None, device="card", status="done", **values):
        workloads = {key: {"passes_per_second": speed} for key, speed in (speeds or {}).items()}
        Part(name, tmp_path, small=False).record(status=status, device=device, workloads=workloads, **values)

    record("sync", device="another card", sync_seconds=0.1)
    record("stock", {"64": 100, "uneven": 50})
    record("hf", {"64": 90, "uneven": 30})
    record("native", {"64": 95}, status="unfinished")
    record("sft", tokens_per_second=30, first_loss=2.0, compile=False, estimated_gib=44, peak_gib=40)
    record("trl", tokens_per_second=20, first_loss=2.5, compile=False)
    summary = json.loads((tmp_path / "summary.json").read_text())

    assert summary["device"] == "card" and summary["parts"]["sync"]["status"] == "not run"
    ratios = {"hf_vs_vllm": 0.6, "split_vs_vllm": None, "native_vs_vllm": None, "sft_vs_trl": 1.5}
    assert ratios.items() <= summary["ratios"].items()
    assert [name for name, passed in summary["checks"].items() if not passed] == ["native_ran", "sft_loss_is_trls"]
    met = {"hf_vs_vllm_64": True, "hf_vs_vllm_uneven": False, "sft_estimate_error": True, "sync_seconds": None}
    assert {name: summary["targets"][name]["met"] for name in met} == met
    assert "FAILED  native_ran" in report(summary)

    record("split", {"64": 70, "uneven": 46})  # One back end must be the fastest on both workloads.
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert summary["fastest_backend"] == "vllm"

    record("text", replies={"256": {"tokens_per_second": 100}})
    record("merged", replies={"256": {"tokens_per_second": 180}})
    record("trl_grpo", step_seconds=12, reply_tokens=1000)
    record("grpo_merged", step_seconds=6, reply_tokens=900)
    targets = json.loads((tmp_path / "summary.json").read_text())["targets"]
    assert [targets[name]["value"] for name in ("merged_vs_text_256", "grpo_merged_vs_trl")] == pytest.approx(
        [1.8, 1.8]
    )
    assert [targets[name]["met"] for name in ("merged_vs_text_256", "grpo_merged_vs_trl")] == [True, False]

    record("sync", device="cpu", sync_seconds=0.1)
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert summary["targets"]["sync_seconds"] == {"value": 0.1, "target": "< 1", "met": None}


def gpu_check(out, *arguments):
    command = [sys.executable, "-m", "benchmarks.gpu_check", "--out", out, *arguments]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    return done, json.loads((out / "summary.json").read_text())


def test_parts_that_fail_are_reported_and_the_others_go_on(tmp_path):
    earlier = Part("models", tmp_path, small=True)
    earlier.model("cycle").mkdir(parents=True)
    earlier.record(status="done")
    Part("trl", tmp_path, small=True).record(status="done", tokens_per_second=1)
    done, summary = gpu_check(tmp_path, "--small", "--timeout", "1", "hf", "trl")
    assert done.returncode == 1 and "did not pass: hf_ran, trl_ran" in done.stderr
    assert summary["parts"]["trl"].pop("seconds") >= 1
    assert summary["parts"]["trl"] == {"status": "failed", "checks": {}, "error": "stopped after 1 s (--timeout)"}
