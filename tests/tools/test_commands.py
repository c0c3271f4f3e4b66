"""These tests cover the flags and the input of `hybridlink tool`."""

import io
import re
import sys

import pytest

from tests.support.tiny import ROOT
from tools.settings import PluginSettings, PythonSettings, SearchSettings


@pytest.mark.parametrize(
    ("command", "prefix", "schema"),
    [("python", "", PythonSettings), ("search", "", SearchSettings), ("call", "plugins.", PluginSettings)],
)
def test_help_describes_the_commands_own_flags_and_no_others(cli, command, prefix, schema):
    printed = cli("tool", command, "--help")
    flags = {f"--{prefix}{name.replace('_', '-')}" for name in schema.model_fields}
    assert set(re.findall(r"^  (--[\w.-]+)", printed, re.MULTILINE)) == flags
    assert all("".join(key.description.split()) in "".join(printed.split()) for key in schema.model_fields.values())


def test_repeated_list_flags_add_up(cli, tmp_path):
    (tmp_path / "mine.py").write_text("def clock(): ...")
    functions = [f"{ROOT}/examples/unit_tool.py:to_metres", f"{tmp_path}/mine.py:clock"]
    printed = cli("tool", "call", *(f"--plugins.functions={function}" for function in functions))
    assert '"to_metres"' in printed and '"clock"' in printed
    error = cli("tool", "python", "--requires", "no_such_module", "--requires", "math", ok=False)
    assert "'no_such_module'" in error


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_code_on_stdin_may_be_in_any_usual_encoding(cli, monkeypatch, encoding):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("print('café: 3 €')".encode(encoding))))
    assert cli("tool", "python") == "<result>café: 3 €</result>\n"
