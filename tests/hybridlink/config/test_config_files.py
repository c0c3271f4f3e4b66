"""Configs are read as people type and paste them."""

import pytest

from hybridlink.config.loader import load_config
from hybridlink.errors import InputError
from hybridlink.training.rl.config import RLConfig

START = "model: m\ndata: d.jsonl\n"


def load(folder, text, *flags):
    (folder / "rl.yaml").write_text(START + text)
    return load_config(RLConfig, folder / "rl.yaml", flags)


def test_leading_zeros_dates_and_colons_mean_what_was_typed(tmp_path):
    config = load(tmp_path, "output: 2026-13-01\nseed: 010\nsystem_prompt: 1:30\nlr: 0.5")
    assert (str(config.output), config.seed, config.system_prompt, config.lr) == ("2026-13-01", 10, "1:30", 0.5)


def test_one_item_needs_no_list_and_files_are_found_from_any_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = "output: o\nplugins: {functions: 'a b.py:f', mcp: \"serve 'my notes' $HOME\"}\nsearch: {corpus: c.csv}"
    config = load(tmp_path, text, "--tools", "f, search")
    assert config.tools == ("f", "search") and config.search.corpus == str(tmp_path / "c.csv")
    assert config.plugins.functions == (f"{tmp_path}/a b.py:f",)
    assert [(server.command, server.cwd) for server in config.plugins.mcp] == [
        (("serve", "my notes", "$HOME"), tmp_path)
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("output: o\n```", "line 4 is a Markdown fence"),
        ("search:\n\ttop_k: 3", "line 4 is indented with a tab"),
        ("output:\xa0o\nseed: 1", "line 3 has a no-break space"),
        ("seed: " + "[" * 3000, "nested too deeply"),
        ("output: o\nplugins: {functions: mine.py}", "FILE.py:FUNCTION"),
        ("output: o\nplugins: {mcp: [{comand: x}]}", "did you mean 'command'"),
        ("output: o\nreward: {functions: [{function: 'a.py:f', wieght: 2}]}", "did you mean 'weight'"),
        ("output: o\nsearch: {url: 'http://127.0.0.1:1/retrieve'}", "needs a `backend`"),
        ("output: o\nsearch: {timeout: .inf}", "search.timeout"),
    ],
    ids=lambda value: value[:30],
)
def test_a_fault_is_named(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        load(tmp_path, text)
