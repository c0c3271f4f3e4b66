"""Each long command, killed at random moments, ends with what an unbroken run gives. `KILLS=20` kills more often."""

import os
import random
import shutil
import time
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest

from hybridlink.training.sft.config import SFTConfig
from tests.support.forks import fork
from tests.support.sft import STAGES
from tests.support.tiny import assert_same_training, left_over, rl_settings, sum_row, write_config, write_rows

pytestmark = pytest.mark.slow
KILLS = int(os.environ.get("KILLS", 2))


@dataclass
class Job:
    """Each runs in a folder of its own, and writes to `out` there."""

    command: list
    progress: str  # This file changes once the work has begun.
    files: str = "*"  # These must be the unbroken run's, byte for byte.
    start: Path | None = None  # A training starts here. Its rounding depends on when tool results join the batch.


def contents(out, pattern):
    return {path.relative_to(out): path.read_bytes() for path in out.glob(pattern) if path.is_file()}


def sft(trained, eight, folder, names=STAGES, **changes):
    stages = {name: {"epochs": 12, "lr": 1e-3} for name in names}
    values = {"model": str(trained), "data": str(eight), "output": "out", "batch_size": 4, "save_every": 3}
    config = SFTConfig(**values, stages=stages, python={"sandbox": "monty"}, **changes)
    return Job(
        ["sft", "--config", write_config(folder / "sft.yaml", config)], "out/metrics.jsonl", "samples.jsonl", trained
    )


def lookahead_sft(trained, eight, folder):
    return sft(trained, eight, folder, STAGES, link="lookahead", lookahead={"width": 32, "layers": 1})


def rl(trained, eight, folder):
    config = rl_settings(trained, eight, "out", steps=4 + KILLS // 2, save_every=1, python={})
    return Job(
        ["rl", "--config", write_config(folder / "rl.yaml", config)], "out/metrics.jsonl", "samples.jsonl", trained
    )


def evaluation(trained, eight, folder):
    data = write_rows(folder / "problems.jsonl", [sum_row(a, b) for a in range(8) for b in range(6)])
    command = ["eval", "--model", trained, "--task", "math", "--data", data, "--budget", 80, "--out", "out"]
    command += ["--method", "hybrid,text", "--temperature", 1, "--engine.max-batch", 4]
    return Job(command, "out/episodes.jsonl", "episodes.jsonl")


def audit(trained, eight, folder):
    command = ["audit", "--model", trained, "--task", "math", "--data", eight, "--budget", 80, "--out", "out"]
    return Job([*command, "--python.sandbox", "monty"], "out/.audit.json.journal")


def generate(trained, eight, folder):
    return Job(["data", "generate", "-n", 60, "--out", "out/rows.jsonl"], "out/.rows.jsonl.journal")


def convert(trained, eight, folder):
    rows = [{"question": f"{a} and 2?", "equation": f"{a} + 2", "answer": a + 2 + (a % 7 == 0)} for a in range(60)]
    command = ["data", "convert", write_rows(folder / "sums.jsonl", rows), "--out", "out/rows.jsonl", "--holdout", 5]
    return Job(command, "out/.rows.jsonl.journal")


def annotate(trained, eight, folder):
    steps = "<think>Take {0} of them. Add {1} more. Count them all. So that is it.</think><answer>1</answer>"
    rows = [{"question": "Q?", "rounds": [{"assistant": steps.format(a, b)}]} for a in range(25) for b in range(20)]
    command = ["data", "annotate", write_rows(folder / "texts.jsonl", rows), "--model", trained]
    return Job([*command, "--out", "out/rows.jsonl"], "out/.rows.jsonl.journal")


def export(trained, eight, folder):
    return Job(["export", "--model", trained, "--out", "out", "--overwrite"], ".out.partial", "**/*")


def wait_for_work(job, folder, process):
    def stamp():
        try:
            return (folder / job.progress).stat().st_size
        except FileNotFoundError:
            return 0

    least = stamp()
    while process.is_alive() and (now := stamp()) <= least:
        least = now
        time.sleep(0.001)


def finish(job, folder, process, unbroken=None):
    process.join(600)
    assert process.exitcode == 0, (folder / "log").read_text()[-3000:]
    if unbroken:
        assert contents(folder / "out", job.files) == contents(unbroken, job.files)
    if unbroken and job.start:
        assert_same_training(folder / "out", unbroken, job.start)


def kill(process):
    """Kill the command alone, as the kernel does when memory runs out. Return the processes that it had started."""
    try:
        target = psutil.Process(process.pid)
        target.suspend()
        children = target.children(recursive=True)
        target.kill()
    except psutil.NoSuchProcess:
        children = []
    process.join()
    return children


@pytest.mark.parametrize("make", [sft, lookahead_sft, rl, evaluation, audit, generate, convert, annotate, export])
def test_a_command_that_is_killed_again_and_again_loses_and_doubles_nothing(make, trained, eight, tmp_path):
    job, rng = make(trained, eight, tmp_path), random.Random(0)
    process, began = fork(job.command, tmp_path / "whole"), time.monotonic()
    wait_for_work(job, tmp_path / "whole", process)
    to_start = time.monotonic() - began
    process.join(600)
    at_work = time.monotonic() - began - to_start
    finish(job, tmp_path / "whole", process)
    unbroken = tmp_path / "whole" / "out"

    folder, kills, children = tmp_path / "killed", 0, []
    while kills < KILLS:
        process = fork(job.command, folder)
        if rng.random() < 0.25:
            process.join(rng.uniform(0, to_start))
        else:
            wait_for_work(job, folder, process)
            process.join(rng.uniform(0, at_work / 3))
        children += kill(process)
        if process.exitcode == -9:
            kills += 1
        else:  # The command got to its end first.
            finish(job, folder, process, unbroken)
            shutil.rmtree(folder)
    finish(job, folder, fork(job.command, folder), unbroken)
    assert not left_over(children, 150)  # Ray's agents take a minute, if it had not finished starting.
