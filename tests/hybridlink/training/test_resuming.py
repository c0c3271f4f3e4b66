"""A stopped run accepts only changes that leave its learning alone, and survives a damaged checkpoint."""

import json
import os
import shutil
from pathlib import Path

import pytest
import yaml

from hybridlink.config.loader import load_config, merge
from hybridlink.data.staging import Staging
from hybridlink.errors import InputError
from hybridlink.training.integrity import seal
from hybridlink.training.rl.config import RLConfig
from hybridlink.training.run_folder import RunFolder
from hybridlink.training.sft.config import SFTConfig
from tests.support.sft import STAGES, seeded_metrics, settings
from tests.support.tiny import ROOT, write_rows
from train_sft import train

SAMPLES = ROOT / "tests" / "samples" / "v1"
CHECKPOINT = SAMPLES / "stopped-rl" / "checkpoints" / "step-3"
RELEASED = Path(__file__).with_name("released_configs")  # These stored configs have every key, the retired ones too.
START = ["--model=m", "--output=run", "--data=a.jsonl", "--validation.data=b.jsonl", "--search.corpus=c.jsonl"]


def claim(*flags, sandbox="bubblewrap", overwrite=False):
    config = load_config(RLConfig, None, [*START, *flags])
    run = RunFolder(config.output)
    with run.claim("rl", config, overwrite, sandbox):
        return run


@pytest.fixture
def stopped(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "abc":
        write_rows(tmp_path / f"{name}.jsonl", [{"question": "1+1?", "answer": "2"}])
    shutil.copytree(SAMPLES / "base", "m")
    run = claim()
    for step in (3, 6):
        shutil.copytree(CHECKPOINT, run.checkpoint(step))
    return run


def test_what_changes_only_speed_and_memory_may_differ_and_is_recorded(stopped):
    flags = "--micro-batch-tokens 99 --rollout.vllm.gpu-memory-utilization 0.2 --rollout.engine.cache-tokens 4096"
    flags += " --rollout.engine.max-batch 3 --rollout.workers 2 --learners 2 --plugins.processes 1 --steps 900"
    assert len(claim(*flags.split()).checkpoints()) == 2
    assert yaml.safe_load((stopped.path / "config.yaml").read_text())["micro_batch_tokens"] == 99


@pytest.mark.parametrize("flag", ["lr=0.1", "rules.max_calls_per_tool.python=1", "latent_rounds=1", "search.top_k=1"])
def test_what_changes_the_learning_is_refused_even_if_the_run_is_older_than_the_key(stopped, flag):
    stored = yaml.safe_load((stopped.path / "config.yaml").read_text())
    del stored["latent_rounds"]
    (stopped.path / "config.yaml").write_text(yaml.safe_dump(stored))
    with pytest.raises(InputError, match=f"with another {flag.partition('=')[0]} "):
        claim(f"--{flag}")


@pytest.mark.parametrize("name", ["a.jsonl", "b.jsonl", "c.jsonl"], ids=["data", "validation", "corpus"])
def test_contents_are_compared_and_not_dates(stopped, tmp_path, name):
    path = tmp_path / name
    content, times = path.read_text(), path.stat()
    path.write_text(content.replace("2", "3"))
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    with pytest.raises(InputError, match=f"{name} has changed since the run"):
        claim()
    path.write_text(content)
    assert len(claim().checkpoints()) == 2


@pytest.mark.parametrize(
    "flag", ["reward.functions={}:f", "plugins.functions={}:f", "plugins.mcp=python {}", "environment={}:Shop"]
)
@pytest.mark.parametrize("edited", ["mine.py", "lib/helper.py"])
def test_the_source_of_rewards_tools_and_environments_is_compared(stopped, tmp_path, flag, edited):
    (tmp_path / "lib").mkdir()
    (tmp_path / "mine.py").write_text("import json\nfrom lib import helper\n")
    (tmp_path / "lib" / "helper.py").write_text("SIGN = 1\n")
    claim(flag := f"--{flag.format('mine.py')}", overwrite=True).final.mkdir()
    (tmp_path / "unrelated.py").write_text("SIGN = 2\n")
    claim(flag)
    with (tmp_path / edited).open("a") as file:
        file.write("SIGN = -1\n")
    with pytest.raises(InputError, match=f"{edited} has changed since the run"):
        claim(flag)


def test_a_function_from_python_is_compared_by_its_code(stopped):
    def staged(source):
        exec(source, names := {"__name__": "__main__"})
        return f"--reward.functions={Staging(stopped.path).code(names['reward'], 'reward-0')}"

    claim(staged("def reward(score): return score"), overwrite=True).final.mkdir()
    claim(staged("\n\ndef reward(score): return score"))
    with pytest.raises(InputError, match="given from Python as reward-0 has changed"):
        claim(staged("def reward(score): return -score"))


def test_a_finished_run_is_not_taken_for_that_of_other_weights_or_another_sandbox(stopped):
    stopped.final.mkdir()
    with pytest.raises(InputError, match=r"the sandbox \(bubblewrap, now monty\) has changed"):
        claim(sandbox="monty")
    shutil.copy(CHECKPOINT / "model.safetensors", "m")
    with pytest.raises(InputError, match="the model m has changed"):
        claim()


@pytest.mark.parametrize("overwrite", [False, True], ids=["nothing-saved", "overwrite"])
def test_a_fresh_start_removes_only_what_a_run_wrote(stopped, overwrite):
    if not overwrite:
        shutil.rmtree(stopped.path / "checkpoints")
    (stopped.path / "logs").mkdir()
    for name in ("logs/slurm-1.out", "notes.md", "logs/events.out.tfevents.1", "metrics.jsonl"):
        (stopped.path / name).write_text("")
    claim("--lr=0.1", overwrite=overwrite)
    left = {path.name for path in stopped.path.rglob("*") if path.is_file()}
    assert left == {"slurm-1.out", "notes.md", "run.json", "config.yaml", ".lock"}


def resume_stored(run, kind, changes, *flags):
    """Resume from a config that has every key of the first stored format, and no fingerprint."""
    stored = yaml.safe_load((RELEASED / f"{kind}.yaml").read_text().replace("FOLDER", os.getcwd()))
    shutil.rmtree(run.path / "checkpoints", ignore_errors=True)
    (run.path / "stages").mkdir(exist_ok=True)
    (run.path / "run.json").write_text(json.dumps({"format_version": 1, "kind": kind, "sandbox": None}))
    (run.path / "config.yaml").write_text(yaml.safe_dump(merge(stored, changes)))
    schema, own = {"sft": (SFTConfig, []), "rl": (RLConfig, ["--environment=http://127.0.0.1:1"])}[kind]
    config = load_config(schema, None, [*START, *own, *flags])
    with run.claim(kind, config, False, None):
        return load_config(schema, run.path / "config.yaml") == config


def test_a_stored_run_folder_resumes_unless_a_retired_key_had_an_effect(stopped):
    assert resume_stored(stopped, "sft", {}) and resume_stored(stopped, "sft", {"share_prefixes": True})
    assert resume_stored(stopped, "rl", {})
    assert resume_stored(stopped, "rl", {"rollout": {"overlap": True, "colocate": False}}, "--rollout.max-staleness=1")
    for changes in ({"chunking": "digit"}, {"stages": {"link_refit": {"epochs": 1}}}):
        with pytest.raises(InputError, match=r"(chunking|link_refit)' no longer exists"):
            resume_stored(stopped, "sft", changes)


def cut(path):
    path.write_bytes(path.read_bytes()[:-9])


def zeroed(path):
    path.write_bytes(bytes(path.stat().st_size))


@pytest.mark.parametrize("sealed", [True, False], ids=["sealed", "format-1"])
@pytest.mark.parametrize("harm", [cut, zeroed, os.remove])
@pytest.mark.parametrize("name", ["state/optimizer.pt", "state/trainable.safetensors", "state/progress.json"])
def test_a_damaged_part_is_named_and_the_last_whole_checkpoint_is_used(stopped, logged, name, harm, sealed):
    if sealed:
        seal(stopped.checkpoint(6))
    harm(stopped.checkpoint(6) / name)
    assert claim().checkpoints() == [stopped.checkpoint(3)]
    assert f"step-6/{name} is " in logged.text and (stopped.path / "checkpoints/step-6.damaged/config.json").exists()


def test_a_real_run_resumes_from_the_checkpoint_before_a_damaged_one(base, eight, tmp_path, logged):
    stages = {name: {"epochs": 2 * (name == STAGES[0]), "lr": 1e-3} for name in STAGES}
    config = settings(base, eight, tmp_path, stages=stages, save_every=1)

    def stopping(run, *_):
        if len(run.checkpoints(STAGES[0])) == 2:
            raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(RunFolder, "prune", stopping)
        train(config)
    before = seeded_metrics(tmp_path)
    cut(RunFolder(tmp_path).checkpoint(2, STAGES[0]) / "state" / "optimizer.pt")
    train(config)
    assert f"Resuming from {RunFolder(tmp_path).checkpoint(1, STAGES[0])}" in logged.text
    after = seeded_metrics(tmp_path)
    assert len(before) == 2 and after[:2] == before and [row["step"] for row in after] == [1, 2, 3, 4]


@pytest.mark.parametrize("harm", [cut, os.remove])
def test_without_a_whole_checkpoint_the_run_stops_and_nothing_is_moved(stopped, harm):
    for checkpoint in stopped.checkpoints():
        seal(checkpoint)
        harm(checkpoint / "chat_template.jinja")
    with pytest.raises(InputError, match=r"step-6/chat_template.jinja is .*no earlier checkpoint is whole"):
        claim()
    assert len(stopped.checkpoints()) == 2


def test_a_run_without_a_fingerprint_resumes_and_gains_one(stopped):
    record = json.loads((stopped.path / "run.json").read_text())
    digests = record.pop("fingerprint")
    (stopped.path / "run.json").write_text(json.dumps(record))
    with pytest.raises(InputError, match="the sandbox"):
        claim(sandbox="monty")
    claim()
    assert json.loads((stopped.path / "run.json").read_text())["fingerprint"] == digests and len(digests) == 6
