"""`make bench` runs, gives its sides the same work, and does its arithmetic right. Nothing here is timed."""

import json
import subprocess
import sys
from dataclasses import asdict

import pytest

from benchmarks.speed.measuring import Side, Work, compare
from benchmarks.speed.summary import summarise
from tests.support.tiny import ROOT, make_base


def test_ratios_pair_the_repeats_and_take_the_fastest_baseline():
    def workload(**sides):
        return {
            "machine": {"gflops": 100, "gigabytes_per_second": 10},
            "sides": {k: asdict(v) for k, v in sides.items()},
        }

    summary = summarise(
        {
            "sft": workload(ours=Side([1, 2, 4]), trl_grouped=Side([9, 9, 9], [0] * 3), trl_unpadded=Side([3, 4, 4])),
            "rl_step": workload(
                ours=Side([4], gflop=100, gigabytes=20), ours_zero_latency=Side([2]), lockstep=Side([20], waited=[6])
            ),
        }
    )
    assert summary["ratios"] == {"sft_vs_trl": 2, "rl_step_vs_lockstep": 5, "rl_step_vs_lockstep_zero_latency": 7}
    assert summary["spreads"]["sft_vs_trl"] == {"median": 2, "low": 1, "high": 3}
    assert summary["shares_of_limit"] == {"rl_step": {"matmul": 0.25, "bandwidth": 0.5}}


def test_sides_that_do_different_work_are_not_compared():
    with pytest.raises(RuntimeError, match="different work"):
        compare({"ours": lambda: Work(9), "theirs": lambda: Work(10)}, 1)


@pytest.mark.slow
def test_the_benchmark_runs_and_the_sides_write_the_same_tokens(tmp_path):
    model = make_base(tmp_path / "base", max_position_embeddings=2048)
    flags = ["mixed", "rl_step", "sft", "--small", "--repeats", "1", "--model", model, "--out", tmp_path]
    done = subprocess.run([sys.executable, "-m", "benchmarks.speed", *flags], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert {"mixed_vs_generate", "rl_step_vs_lockstep", "sft_vs_trl"} < {*summary["ratios"]}
    assert [side["same_tokens"] for side in summary["workloads"]["mixed"]["sides"].values()] == [1, 1, 1]
