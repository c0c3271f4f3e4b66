"""What a release stored opens in every later one."""

import json
import shutil

import pytest

from rollout import Agent, Rules
from tests.support import in_process
from tests.support.tiny import ROOT, read_lines
from tests.support.write_samples import EVAL, SEARCH, STOPPED_RL, STOPPED_SFT, TASK


@pytest.fixture(params=sorted(run.parent.name for run in (ROOT / "tests" / "samples").glob("*/run")))
def samples(request, tmp_path, monkeypatch):
    folder = shutil.copytree(ROOT / "tests" / "samples" / request.param, tmp_path / "samples")
    monkeypatch.chdir(folder)
    return folder


def test_a_stored_checkpoint_gives_the_episodes_that_it_gave(samples):
    stored = read_lines(samples / "run" / "eval" / "episodes.jsonl")
    agent = Agent.from_pretrained("run", tool_settings={"python": {"sandbox": "monty"}})
    episodes = agent.run_many([record["question"] for record in stored], rules=Rules(budget=70))
    assert [(episode.output, episode.latent_steps) for episode in episodes] == [
        (record["output"], record["latent_steps"]) for record in stored
    ]
    assert all(episode.latent_steps for episode in episodes)


@pytest.mark.parametrize("kind", ["surprisal", "equation", "pause"])
def test_checkpoints_of_recipes_that_are_gone_give_the_episodes_that_they_gave(kind, tmp_path, cli):
    run = shutil.copytree(ROOT / "tests/samples/v2/dense" / kind, tmp_path / kind)
    agent = Agent.from_pretrained(run, tool_settings={"python": {"sandbox": "monty"}})
    for stored in read_lines(run / "episodes.jsonl"):
        episode = agent.run(stored["question"], rules=Rules(budget=70, density=stored.pop("density")))
        assert stored.items() <= (episode.record() | {"thoughts": episode.thoughts}).items()
    cli("report", run)
    assert (run / "report.html").exists()


def test_a_stored_lookahead_checkpoint_merges_the_chunks_that_it_merged():
    run = ROOT / "tests/samples/v3/lookahead"
    agent = Agent.from_pretrained(run, tool_settings={"python": {"sandbox": "monty"}})
    for stored in read_lines(run / "episodes.jsonl"):
        episode = agent.run(stored["question"], rules=Rules(budget=70, draft="none"))
        assert stored.items() <= (episode.record() | {"thoughts": episode.thoughts}).items()
        assert episode.merged_tokens > episode.latent_steps


def test_a_stored_evaluation_is_continued_and_reported_with_its_run(samples, cli):
    stored = read_lines(samples / "run" / "eval" / "episodes.jsonl")
    cli(*EVAL, "--max-samples", 6)
    continued = read_lines(samples / "run" / "eval" / "episodes.jsonl")
    assert len(continued) == 6 and continued[:4] == stored
    cli("report", "run")
    assert "run/final" in (samples / "run" / "report.html").read_text()


def test_a_new_audit_has_the_keys_of_a_stored_one(samples, cli):
    cli("audit", *TASK, "--out", "again")
    stored, new = (json.loads((samples / folder / "audit.json").read_text()) for folder in ("run/eval", "again"))
    assert stored.keys() <= new.keys()


def test_a_stored_index_answers(samples, cli):
    assert "[Nile]" in cli(*SEARCH)


@pytest.mark.parametrize("command", [STOPPED_SFT, STOPPED_RL], ids=["sft", "rl"])
def test_a_stored_run_that_was_stopped_resumes(samples, command, cli, logged, monkeypatch):
    monkeypatch.setattr("rollout.distributed.cluster.connect", in_process.connect)
    run = samples / command[command.index("--output") + 1]
    before = read_lines(run / "metrics.jsonl")
    cli(*command)
    assert "Resuming from" in logged.text
    after = read_lines(run / "metrics.jsonl")
    assert (run / "final").is_dir() and after[: len(before)] == before
    assert len({(row.get("stage"), row["step"]) for row in after}) == len(after) > len(before)
