"""These tests use the command line, configs and the Python interface as a user does."""

import io
import json
import subprocess
import sys

import pytest

from hybridlink.cli import COMMANDS
from hybridlink.config.loader import load_config
from hybridlink.model.checkpoint import load_model
from hybridlink.training.sft.config import SFTConfig
from rollout import Agent, Rules, Sampling
from tests.support.tiny import EIGHT, gold


def python(*arguments, cwd=None):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, cwd=cwd, timeout=120)


def test_help_answers_without_torch():
    script = f"""
import contextlib, sys
from hybridlink.cli import main
for name in {["", *COMMANDS]}:
    with contextlib.suppress(SystemExit):
        main([*name.split(), "--help"])
sys.exit("torch" in sys.modules)
"""
    done = python("-P", "-c", script)
    assert done.returncode == 0 and done.stdout.count("usage: hybridlink") == len(COMMANDS) + 1, done.stderr


def test_a_users_files_shadow_nothing_in_the_command_and_a_script_is_told(tmp_path):
    (tmp_path / "rewards.py").touch()
    done = python("-c", "import rollout", cwd=tmp_path)
    assert done.returncode == 0 and "rewards.py shadows HybridLink's `rewards`" in done.stderr
    (tmp_path / "tools.py").touch()
    done = python("-c", "import rollout", cwd=tmp_path)
    assert done.returncode == 1 and "tools.py shadows HybridLink's `tools`" in done.stderr
    (tmp_path / "a.jsonl").write_text(json.dumps({"output": "\\boxed{\\sqrt{4}}", "answer": "2"}))
    done = python("-m", "hybridlink", "score", "--kind", "math", "a.jsonl", cwd=tmp_path)
    assert (json.loads(done.stdout), done.stderr) == ({"score": 1}, "")


def test_flags_override_a_config_which_overrides_the_one_it_extends(tmp_path):
    (tmp_path / "a.yaml").write_text("model: m\noutput: o\ndata: [x, {path: y}]\nspan: {min_steps: 1, max_steps: 9}")
    (tmp_path / "b.yaml").write_text("extends: a.yaml\nspan: {max_steps: 8}\nbatch_size: 2")
    flags = ["--batch-size=3", "--text_only", "--data.1.limit", "5", "--stages.format-activation.lr", "1e-3"]
    config = load_config(SFTConfig, tmp_path / "b.yaml", [*flags, "--system-prompt", "no: 007"])
    assert (config.span.min_steps, config.span.max_steps, config.batch_size, config.text_only) == (1, 8, 3, True)
    assert [(source.path, source.limit) for source in config.data] == [("x", None), ("y", 5)]
    assert (config.stages.format_activation.lr, config.system_prompt) == (1e-3, "no: 007")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("bach_size: 2", "unknown key 'bach_size'; did you mean 'batch_size'?"),
        ("stages: {self_conditioned: {linklr: 1}}", "did you mean 'link_lr'?"),
        ("batch_size: 0", "batch_size: Input should be greater than 0"),
        ("span: {min_steps: 9, max_steps: 3}", "min_steps (9) is above max_steps (3)"),
        ("model: again", "line 4: 'model' is given twice"),
        ("\tseed: 1", "line 4"),
        ("extends: a.yaml", "leads back to this file"),
    ],
)
def test_a_faulty_config_gets_one_line_that_names_the_fault(cli, tmp_path, line, message):
    (tmp_path / "a.yaml").write_text(f"model: m\noutput: {tmp_path / 'run'}\ndata: generated\n{line}\n")
    error = cli("sft", "--config", tmp_path / "a.yaml", ok=False)
    assert message in error and "a.yaml" in error and not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("evl", "did you mean 'eval'?"),
        ("sft --config none.yaml", "none.yaml: No such file"),
        ("rl --output x", "'model' is missing"),
        ("ask --model ./no/such/folder Q", "no such folder"),
        ("ask --model m --temperature -1 Q", "temperature"),
        ("eval --model m --task svmap", "did you mean 'svamp'?"),
        ("eval --model m --task math", "needs --data"),
        ("eval --model m --task generated --max-samples 0", "--max-samples"),
        ("export --model m", "give --out, --push or both"),
    ],
)
def test_bad_options_get_one_line(cli, words, message):
    assert message in cli(*words.split(), ok=False)


@pytest.mark.parametrize("device", ["gpu", "cuda"])
def test_a_device_that_is_not_there_is_named(cli, trained, device):
    assert f"device {device}" in cli("ask", "--model", trained, "--device", device, "Q", ok=False)


def test_ask_streams_the_reply_or_prints_a_record(cli, trained):
    expected = gold(load_model(trained), EIGHT[1])
    assert cli("ask", "--model", trained, EIGHT[1]["question"]) == expected.output + "\n"
    record = json.loads(cli("ask", "--model", trained.parent, "--json", EIGHT[1]["question"]))
    assert (record["output"], record["forward_passes"]) == (expected.output, expected.forward_passes)


def test_chat_is_one_conversation_that_outlives_an_overlong_line(cli, trained, monkeypatch):
    questions = [row["question"] for row in EIGHT[:2]]
    monkeypatch.setattr(sys, "stdin", io.StringIO(f"{questions[0]}\n\n{'x ' * 600}\n{questions[1]}\n"))
    conversation = Agent.from_pretrained(trained).chat(rules=Rules(budget=80))
    replies = [conversation.send(question).output + "\n" for question in questions]
    assert cli("chat", "--model", trained, "--budget", 80) == "".join(replies)


def test_an_agent_answers_in_a_batch_as_it_would_alone(trained):
    agent, options = Agent.from_pretrained(trained), {"sampling": Sampling(temperature=2), "rules": Rules(budget=40)}
    together = [episode.output for episode in agent.run_many(["Q", "Q"], seed=5, **options)]
    assert together == [agent.run("Q", seed=seed, **options).output for seed in (5, 6)] and len({*together}) == 2
