"""Flags and `--help` come from the settings."""

import argparse

import pytest

from eval.runner.options import EvalOptions
from hybridlink.config.flags import parse_with
from hybridlink.config.loader import load_config
from hybridlink.training.rl.config import RLConfig
from rollout.options import Generation


def test_a_repeated_list_flag_adds_up_and_replaces_the_list_of_the_file(tmp_path):
    (tmp_path / "rl.yaml").write_text("model: m\noutput: o\ndata: old.jsonl\nreport_to: [trackio]")
    flags = '--data a.csv --data [b.csv,{"path":"c.csv"}] --data.2.limit 5 --tools python,search --tools own'
    flags += " --report-to wandb --report_to tensorboard --reward.functions a.py:f --reward.functions b.py:g"
    flags += " --python.command first --python.command second --lr 1 --lr 2"
    config = load_config(RLConfig, tmp_path / "rl.yaml", flags.split())
    assert [(source.path, source.limit) for source in config.data] == [("a.csv", None), ("b.csv", None), ("c.csv", 5)]
    assert config.tools == ("python", "search", "own") and config.report_to == ("wandb", "tensorboard")
    assert [term.function[-6:] for term in config.reward.functions] == ["a.py:f", "b.py:g"]
    assert (config.lr, config.python.command) == (2, ("second",))


@pytest.mark.parametrize("given", ["a.jsonl", "[a.jsonl]", "{path: a.jsonl}", "[{path: a.jsonl, limit: 3}]"])
@pytest.mark.parametrize("key", ["data.limit", "data.0.limit"])
def test_a_flag_reaches_into_a_source_however_the_file_spells_it(tmp_path, given, key):
    text = f"model: m\noutput: o\ndata: {given}\nvalidation: {{data: v.csv}}\nreward: {{functions: 'a.py:f'}}"
    (tmp_path / "rl.yaml").write_text(text)
    flags = [f"--{key}=8", "--validation.data.limit=2", "--reward.functions.0.weight=3"]
    config = load_config(RLConfig, tmp_path / "rl.yaml", flags)
    sources = [*config.data, config.validation.data]
    assert [(source.path, source.limit) for source in sources] == [("a.jsonl", 8), ("v.csv", 2)]
    assert [(term.function[-6:], term.weight) for term in config.reward.functions] == [("a.py:f", 3)]


@pytest.mark.parametrize(
    ("flags", "paths"), [("--data a --data b", ["a", "b"]), ("--data.path a", ["a"]), ("--data.0.path a", ["a"])]
)
def test_a_key_without_an_index_goes_to_every_source_in_any_order_of_flags(flags, paths):
    config = load_config(RLConfig, None, ["--model=m", "--output=o", "--data.limit=8", *flags.split()])
    assert [(source.path, source.limit) for source in config.data] == [(path, 8) for path in paths]


def test_the_flags_of_a_command_without_a_config_add_up_too():
    flags = ["--plugins.functions=a.py:f", "--plugins.functions=a.py:g", "--plugins.mcp=one 1", "--plugins.mcp=two"]
    _, options = parse_with(
        EvalOptions, argparse.ArgumentParser(), [*flags, "--tools=f", "--tools=g", "--retry-failed"]
    )
    assert [name[-1] for name in options.plugins.functions] == ["f", "g"] == list(options.tools)
    assert [server.command for server in options.plugins.mcp] == [("one", "1"), ("two",)] and options.retry_failed
    assert parse_with(EvalOptions, argparse.ArgumentParser(), ["--tools=none"])[1].tools == ()


@pytest.mark.parametrize(
    ("command", "unusable"),
    [("chat", "--latent-steps"), ("serve", "--team"), ("eval", "--text-only"), ("audit", "--text-only")],
)
def test_help_describes_the_flags_and_shows_none_that_the_command_cannot_use(cli, command, unusable):
    text = " ".join(cli(command, "--help").split())
    described = " ".join(Generation.model_fields["seed"].description.split())
    assert f"--seed X {described}" in text and "(default: 4096)" in text and unusable not in text
