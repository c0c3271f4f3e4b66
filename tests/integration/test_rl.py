"""These tests run `train_rl.py` with real Ray actors."""

import json
import os
import signal
import subprocess
from statistics import fmean

import pytest

import train_sft
from hybridlink.model.checkpoint import load_model
from hybridlink.training.sft.config import SFTConfig
from rollout.distributed import cluster
from rollout.distributed.handles import Actor
from tests.support import in_process
from tests.support.tiny import EIGHT, assert_same_training, read_lines, rl_settings, sum_row, write_rows
from train_rl import train

pytestmark = pytest.mark.usefixtures("local_ray")


@pytest.mark.slow
def test_grpo_raises_a_tiny_models_reward(trained, tmp_path_factory, tmp_path):
    # SFT on rows that give the right answer one time in three; only the reward tells which that is.
    folder = tmp_path_factory.mktemp("unsure")
    wrong = [
        row | {"rounds": [row["rounds"][0], sum_row(digit, 0)["rounds"][1]]} for row in EIGHT[:2] for digit in (0, 1)
    ]
    stages = {"format_activation": {"epochs": 0}, "hybridlink_activation": {"epochs": 0}}
    stages["self_conditioned"] = {"epochs": 60, "lr": 3e-3}
    data = write_rows(folder / "rows.jsonl", EIGHT[:2] + wrong)
    sizes = {"micro_batch_size": 6, "system_prompt": "Be brief.", "span": {"min_steps": 2, "max_steps": 20}}
    train_sft.train(SFTConfig(model=str(trained), output=folder, data=str(data), stages=stages, **sizes))

    sizes = {"steps": 14, "prompts_per_step": 4, "group_size": 8, "lr": 3e-4, "temperature": 1, "refill": 1}
    sizes |= {"save_every": 2, "keep_last": 1, "validation": {"data": str(data), "every": 7, "rules": {"budget": 90}}}
    train(rl_settings(folder, data, tmp_path, report_to=["tensorboard"], **sizes))
    rows = read_lines(tmp_path / "metrics.jsonl")
    start, *rows = rows
    rewards = [row["reward"] for row in rows]
    assert fmean(rewards[-4:]) > fmean(rewards[:2]) + 0.3, rewards
    assert max(row["logprob_gap"] for row in rows if "logprob_gap" in row) < 1e-4  # Every sync arrived.
    assert all((row["groups"] > 4) == (row["zero_variance_groups"] + row["dropped_groups"] > 0) for row in rows)
    assert [row["step"] for row in rows if {"eval_accuracy", "eval_loss"} <= row.keys()] == [7, 14]
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["step-14"]
    best = json.loads((tmp_path / "best" / "validation.json").read_text())
    assert best["accuracy"] == max(row.get("eval_accuracy", 0) for row in [start, *rows])
    assert [stage["stage"] for stage in load_model(tmp_path).agent_config.recipe] == ["sft", "sft", "rl"]
    assert {"output", "reward", "latent_steps"} <= read_lines(tmp_path / "samples.jsonl")[0].keys()
    assert b"train/logprob_gap" in b"".join(path.read_bytes() for path in tmp_path.rglob("events.out.*"))


def test_seeded_steps_on_ray_equal_those_in_one_process(trained, eight, tmp_path, monkeypatch):
    train(rl_settings(trained, eight, tmp_path / "ray", steps=3, rollout={"weight_transport": "direct"}))
    assert [row["fallback_routes"] for row in read_lines(tmp_path / "ray" / "metrics.jsonl")] == [0] * 3
    monkeypatch.setattr(cluster, "connect", in_process.connect)
    train(rl_settings(trained, eight, tmp_path / "here", steps=3))
    assert_same_training(tmp_path / "ray", tmp_path / "here", trained)


def test_an_async_actor_has_the_drivers_priority_and_outlives_sigterm_which_its_children_do_not():
    class Streaming:  # It is local, so that Ray sends its code along.
        async def stream(self):
            yield

    def facts(_):
        os.kill(os.getpid(), signal.SIGTERM)
        return os.nice(0), subprocess.run(["sh", "-c", "kill $$; sleep 5"]).returncode

    Streaming.__module__ = "os"
    actor = Actor(Streaming, {})
    actor.start(Streaming).get()
    assert actor.call(facts).get() == actor.call(facts).get() == (os.nice(0), -signal.SIGTERM)
