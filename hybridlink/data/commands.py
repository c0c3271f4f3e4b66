"""`hybridlink data ...`"""

import argparse
import itertools
import json
import random
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from hybridlink.console import log, positive, progress
from hybridlink.data import generator
from hybridlink.data.converters import CONVERTERS
from hybridlink.data.problems import ANSWER_COLUMNS, parse_problem
from hybridlink.data.readers import read_rows
from hybridlink.data.trajectories import is_trajectory, parse_trajectory
from hybridlink.data.worked import Solution, run_solutions
from hybridlink.errors import InputError
from hybridlink.files import write_jsonl
from tools.python import PythonTool


def show(parser: argparse.ArgumentParser, argv: list[str]) -> None:
    """Print a file's problems or trajectories as they are read, one JSON line each."""
    parser.add_argument("file")
    for index, row in enumerate(read_rows(parser.parse_args(argv).file)):
        record = parse_trajectory(row).record() if is_trajectory(row) else {}
        if not record or (row.first(*ANSWER_COLUMNS) is not None and "question" in record):
            record = parse_problem(row, index).record() | record
        print(json.dumps(record))


def generate(parser: argparse.ArgumentParser, argv: list[str]) -> None:
    """Write generated word problems. Each row is both a trajectory for SFT and a problem for RL or evaluation."""
    parser.add_argument("--count", "-n", type=positive, default=1000)
    parser.add_argument("--split", choices=["train", "test"], default="train")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, help="JSONL file (default: stdout)")
    args = parser.parse_args(argv)
    _emit(_run(list(itertools.islice(generator.generate(args.split, args.seed), args.count))), args.out)


def convert(parser: argparse.ArgumentParser, argv: list[str]) -> None:
    """Turn a data set's rows into trajectories, running each calculation in the sandbox."""
    parser.add_argument("file", type=Path)
    parser.add_argument("--from", dest="layout", choices=list(CONVERTERS), help="default: told by the columns")
    parser.add_argument("--out", type=Path, help="JSONL file (default: stdout)")
    parser.add_argument(
        "--holdout", type=positive, help="put this many random rows in OUT's sibling, NAME.heldout.jsonl"
    )
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(argv)
    if args.holdout and not args.out:
        parser.error("--holdout needs --out")
    if args.out and args.out.resolve() == args.file.resolve():
        parser.error("--out would replace the input file")
    solutions = [
        CONVERTERS[args.layout or ("mawps" if row.first("equation", "equation_infix") else "gsm8k")](row, index)
        for index, row in enumerate(read_rows(args.file))
    ]
    usable = [solution for solution in solutions if solution]
    records = _run(usable)
    report = f"{len(records)} of {len(solutions)} rows converted; {len(solutions) - len(usable)} have no calculation"
    report += f", and in {len(usable) - len(records)} it does not give the answer"
    if len(records) <= (args.holdout or 0):
        raise InputError(f"{args.file}: no rows left to train on: {report}")
    log.info(report)
    if args.holdout:
        held = set(random.Random(args.seed).sample(range(len(records)), args.holdout))
        _emit((records[index] for index in sorted(held)), args.out.with_suffix(".heldout.jsonl"))
        records = [record for index, record in enumerate(records) if index not in held]
    _emit(records, args.out)


def _run(solutions: list[Solution]) -> list[dict[str, Any]]:
    records = progress("running code", len(solutions), run_solutions(solutions, PythonTool()))
    return [record for record in records if record]


def _emit(records: Iterable[dict[str, Any]], out: Path | None) -> None:
    if out:
        write_jsonl(out, records)
        return
    for record in records:
        print(json.dumps(record))
