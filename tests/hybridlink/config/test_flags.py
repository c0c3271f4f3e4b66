"""Flags and `--help`, which come from the settings."""

import argparse

import pytest

from eval.runner.options import parse_options
from hybridlink.config.loader import load_config
from hybridlink.training.rl.config import RLConfig


def test_a_repeated_list_flag_adds_up_and_replaces_the_list_of_the_file(tmp_path):
    (tmp_path / "rl.yaml").write_text("model: m\noutput: o\ndata: old.jsonl\nreport_to: [trackio]")
    flags = '--data a.csv --data [b.csv,{"path":"c.csv"}] --data.2.limit 5 --tools python,search --tools own'
    flags += " --report-to wandb --report_to tensorboard --reward.functions a.py:f --reward.functions b.py:g"
    flags += " --python.command first --python.command second --lr 1 --lr 2"
    config = load_config(RLConfig, tmp_path / "rl.yaml", flags.split())
    assert [(one.path, one.limit) for one in config.data] == [("a.csv", None), ("b.csv", None), ("c.csv", 5)]
    assert config.tools == ("python", "search", "own") and config.report_to == ("wandb", "tensorboard")
    assert [one.function[-6:] for one in config.reward.functions] == ["a.py:f", "b.py:g"]
    assert (config.lr, config.python.command) == (2, ("second",))


def test_the_flags_of_a_command_without_a_config_add_up_too():
    flags = ["--plugins.functions=a.py:f", "--plugins.functions=a.py:g", "--plugins.mcp=one 1", "--plugins.mcp=two"]
    _, options = parse_options(argparse.ArgumentParser(), [*flags, "--tools=f", "--tools=g", "--retry-failed"])
    assert [name[-1] for name in options.plugins.functions] == ["f", "g"] == list(options.tools)
    assert [server.command for server in options.plugins.mcp] == [("one", "1"), ("two",)] and options.retry_failed
    assert parse_options(argparse.ArgumentParser(), ["--tools=none"])[1].tools == ()


@pytest.mark.parametrize(
    ("command", "unusable"),
    [("chat", "--latent-steps"), ("serve", "--team"), ("eval", "--text-only"), ("audit", "--text-only")],
)
def test_help_describes_the_flags_and_shows_none_that_the_command_cannot_use(cli, command, unusable):
    text = " ".join(cli(command, "--help").split())
    assert "--seed X Of the sampling." in text and "(default: 4096)" in text and unusable not in text
