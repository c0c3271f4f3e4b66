"""A job is one run in each real tracker. W&B and Trackio run offline, and are skipped if they are not installed."""

import json

import pytest

from hybridlink.training.run_folder import RunFolder
from hybridlink.training.tracking import tracking
from hybridlink.utils.files import write_json
from tests.support.tiny import rl_settings

SECRET = "sk-very-secret"
JOB = [[("first", 1), ("first", 2), ("second", 1)], [("second", 2)]]  # The job is resumed once, in its second stage.


def run_job(folder, name):
    pytest.importorskip(name)
    config = rl_settings("model", "data", folder, report_to=[name], lr=1e-4, environment=f"mcp:server --key {SECRET}")
    run = RunFolder(folder)
    write_json(folder / "run.json", {})
    for steps in JOB:
        with tracking(config, run) as tracker:
            for stage, step in steps:
                run.append("metrics.jsonl", [row := {"stage": stage, "step": step, "loss": 0.5, "eval_loss": 0.25}])
                tracker.log(row, [{"reward": 1, "episode": "<b>said</b>\n# so"}])


def test_tensorboard_gets_the_real_config_and_steps_that_go_on(tmp_path):
    run_job(tmp_path, "tensorboard")
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(tmp_path / "logs")).Reload()
    assert sorted(event.step for event in events.Scalars("eval/loss")) == [1, 2, 3, 4]
    config, episodes = (
        events.Tensors(f"{tag}/text_summary")[0].tensor_proto.string_val[0].decode() for tag in ("config", "episodes")
    )
    assert (json.loads(config)["lr"], json.loads(config)["group_size"]) == (1e-4, 4) and SECRET not in config
    assert episodes == "    reward: 1\n    episode: <b>said</b>\n    # so"


@pytest.mark.slow
def test_wandb_resumes_one_run_and_gets_no_command_line(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("DIR", "DATA_DIR", "CACHE_DIR", "CONFIG_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    monkeypatch.setattr("sys.argv", ["hybridlink", "rl", "--environment", f"mcp:server --key {SECRET}"])
    run_job(tmp_path / "run", "wandb")
    logs = [*tmp_path.glob("wandb/offline-run-*/run-*.wandb")]
    sent = b"".join(path.read_bytes() for path in [*logs, *tmp_path.glob("wandb/offline-run-*/files/*.*")])
    assert len({path.name for path in logs}) == 1 and b"group_size" in sent and SECRET.encode() not in sent


@pytest.mark.slow
def test_trackio_resumes_one_run(tmp_path, monkeypatch):
    monkeypatch.setenv("TRACKIO_DIR", str(tmp_path))
    run_job(tmp_path / "run", "trackio")
    from trackio.sqlite_storage import SQLiteStorage

    (name,) = SQLiteStorage.get_runs("hybridlink")
    assert [row["step"] for row in SQLiteStorage.get_logs("hybridlink", name)] == [1, 2, 3, 4]
    assert SQLiteStorage.get_run_config("hybridlink", name)["group_size"] == 4
