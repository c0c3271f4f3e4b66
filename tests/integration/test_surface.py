"""surface.txt lists the names that the user docs show. A name may leave it only with an upgrade step in CHANGELOG.md.

`python -m tests.integration.test_surface` writes the file again.
"""

import argparse
import dataclasses
import importlib
import inspect
import re
import typing
from pathlib import Path

import pytest
from pydantic import BaseModel

import hybridlink
import rollout
from eval.runner.api import EvalResult
from eval.runner.options import EvalOptions
from hybridlink.cli import COMMANDS
from hybridlink.training.api import TrainingRun
from hybridlink.training.rl.config import RLConfig
from hybridlink.training.sft.config import SFTConfig
from rollout.agent import Conversation
from rollout.server.app import ROUTES
from tools.base import ToolResult
from tools.settings import PythonSettings

LISTED = Path(__file__).parents[1] / "surface.txt"
EPISODE = ("output", "end", "text_tokens", "latent_steps", "forward_passes", "tool_calls", "record")
EPISODE += ("answer", "thoughts", "kv_positions", "merged_tokens")
RESULTS = (EvalResult, ToolResult, TrainingRun)


def flags(command):
    class Parser(argparse.ArgumentParser):
        def parse_known_args(self, *_, **__):
            raise SystemExit

    parser, (module, function) = Parser(add_help=False), COMMANDS[command][0].split(":")
    with pytest.raises(SystemExit):
        getattr(importlib.import_module(module), function)(parser, [])
    return [name for action in parser._actions for name in action.option_strings or [action.dest.upper()]]


def keys(schema, prefix=""):
    for name, field in schema.model_fields.items():
        kinds = [field.annotation]
        for kind in kinds:
            kinds.extend(typing.get_args(kind))
        nested = [kind for kind in kinds if isinstance(kind, type) and issubclass(kind, BaseModel)]
        yield from keys(nested[0], f"{prefix}{name}.") if nested else [prefix + name]


def surface():
    found = {f"command {name}": flags(name) for name in COMMANDS}
    schemas = (SFTConfig, RLConfig, EvalOptions, PythonSettings, rollout.Rules, rollout.Sampling)
    found |= {f"keys {schema.__name__}": keys(schema) for schema in schemas}
    for owner in (rollout.Agent, Conversation):
        for name, method in inspect.getmembers(owner, inspect.isroutine):
            if not name.startswith("_"):
                found[f"method {owner.__name__}.{name}"] = inspect.signature(method).parameters
    for function in filter(inspect.isfunction, (getattr(hybridlink, name) for name in hybridlink.__all__)):
        found[f"function {function.__name__}"] = inspect.signature(function).parameters
    found |= {f"fields {kind.__name__}": [field.name for field in dataclasses.fields(kind)] for kind in RESULTS}
    episode = rollout.Episode([])
    return found | {
        "names rollout": rollout.__all__,
        "attributes Episode": [name for name in EPISODE if name in dir(episode)],
        "names hybridlink": hybridlink.__all__,
        "routes serve": [*ROUTES],
    }


def listed():
    pairs = (line.split(":") for line in LISTED.read_text().splitlines())
    return {owner: {*names.split()} for owner, names in pairs}


def test_the_public_surface_is_the_listed_one():
    assert {owner: {*names} for owner, names in surface().items()} == listed()


def test_doctor_reports_devices_and_sandboxes(cli, monkeypatch):
    report = dict(line.split(maxsplit=1) for line in cli("doctor").splitlines())
    assert report["monty"] == "runs code" and {"torch", "cpu", "bubblewrap", "vllm", "deepspeed"} < report.keys()
    monkeypatch.setattr("importlib.metadata.distributions", lambda name: [])
    assert re.search(r"not installed \(pip install .*\[vllm\]", cli("doctor"))


if __name__ == "__main__":
    lines = (f"{owner}: {' '.join(sorted(names))}".strip() for owner, names in surface().items())
    LISTED.write_text("\n".join(sorted(lines)) + "\n")
