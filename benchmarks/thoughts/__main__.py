"""`make thoughts`: the same solved problems, written out for each way of thinking that is compared."""

import argparse
import re
import sys
from collections.abc import Callable
from pathlib import Path

from hybridlink.data.io.readers import read_rows
from hybridlink.data.trajectories import Round, Trajectory, Turn, parse_trajectory
from hybridlink.utils.console import run_command
from hybridlink.utils.files import write_jsonl
from tools.sandbox.python import PythonTool
from tools.settings import PythonSettings

_THOUGHT = re.compile(r"<think>.*</think>", re.DOTALL)


def equations(code: str) -> str:
    """A converted row's program as its calculations: `48/2=24; 48+24=72`."""
    python = PythonTool(PythonSettings(sandbox="monty"))  # which starts far faster than CPython
    values: dict[str, str] = {}
    steps = []
    for line in code.splitlines():
        name, _, expression = line.rpartition("=")
        expression = re.sub(r"x\d+", lambda match: values[match[0]], expression)
        values[name] = python(f"round({expression}, 4)").text.removesuffix(".0")
        steps.append(f"{expression}={values[name]}")
    return "; ".join(steps)


def _with_thought(call: Round, thought: str) -> Round:
    return call.model_copy(update={"assistant": _THOUGHT.sub(f"<think>{thought}</think>", call.assistant)})


def terse(call: Round, answer: Round) -> list[Round]:
    assert call.call is not None
    return [_with_thought(call, equations(call.call.argument)), answer]


def no_tool(call: Round, answer: Round) -> list[Round]:
    return [Round(assistant=call.assistant.partition("<python>")[0] + answer.assistant)]


FORMS: dict[str, Callable[[Round, Round], list[Round]]] = {
    "full": lambda call, answer: [call, answer],
    "terse": terse,
    "none": lambda call, answer: [_with_thought(call, ""), answer],
    "no-tool": no_tool,
}


def write_forms(parser: argparse.ArgumentParser, argv: list[str]) -> None:
    """Write a file for each form, from the output of `hybridlink data convert` and `data generate`."""
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args(argv)
    turns = [parse_trajectory(row).turns[0] for file in args.files for row in read_rows(file)]
    for name, form in FORMS.items():
        rows = (Trajectory(turns=[Turn(question=turn.question, rounds=form(*turn.rounds))]) for turn in turns)
        write_jsonl(args.out / f"{name}.jsonl", (row.record() for row in rows))


if __name__ == "__main__":
    run_command(write_forms, "benchmarks.thoughts", sys.argv[1:])
