"""Which changes a stopped run accepts, and what it does about a damaged checkpoint."""

import json
import os
import shutil

import pytest
import yaml

from hybridlink.config.loader import load_config
from hybridlink.errors import InputError
from hybridlink.training.integrity import seal
from hybridlink.training.rl.config import RLConfig
from hybridlink.training.run_folder import RunFolder
from tests.support.tiny import ROOT, write_rows

SAMPLES = ROOT / "tests" / "samples" / "v1"
CHECKPOINT = SAMPLES / "stopped-rl" / "checkpoints" / "step-3"
START = ["--model=m", "--output=run", "--data=a.jsonl", "--validation.data=b.jsonl", "--search.corpus=c.jsonl"]


def claim(*flags):
    config = load_config(RLConfig, None, [*START, *flags])
    run = RunFolder(config.output)
    with run.claim("rl", config, False, None):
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
    claim()
    assert json.loads((stopped.path / "run.json").read_text())["fingerprint"] == digests and len(digests) == 5
