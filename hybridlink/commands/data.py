"""The `hybridlink data` commands show, generate, convert and annotate training data."""

import argparse
import functools
import itertools
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import get_args

from hybridlink.config.flags import parse_with
from hybridlink.config.generation import Span
from hybridlink.config.loader import Settings
from hybridlink.data import generator
from hybridlink.data.convert import job
from hybridlink.data.convert.layouts import LAYOUTS
from hybridlink.data.fingerprint import fingerprint
from hybridlink.data.io.readers import parse_pairs, read_rows
from hybridlink.data.io.rows import MAX_UNUSABLE, Decimals, Row
from hybridlink.data.llm_judge import Judge, JudgeSettings
from hybridlink.data.problems import ANSWER_COLUMNS, parse_problem
from hybridlink.data.trajectories import is_trajectory, parse_trajectory
from hybridlink.data.worked import run_solutions
from hybridlink.markup import FormatName
from hybridlink.utils.console import counting, positive, progress
from hybridlink.utils.journal import journal_of
from hybridlink.utils.outputs import check_files
from tools.sandbox.python import PythonTool
from tools.settings import ToolSettings


def show(parser: argparse.ArgumentParser, argv: list[str]) -> None:
    """Print a file's problems or trajectories as they are read, one JSON line each."""
    _input_options(parser)
    for index, row in enumerate(_rows(parser.parse_args(argv))):
        record = parse_trajectory(row).record() if is_trajectory(row) else {}
        if not record or (row.first(*ANSWER_COLUMNS) is not None and "question" in record):
            record = parse_problem(row, index).record() | record
        print(json.dumps(record))


def generate(parser: argparse.ArgumentParser, argv: list[str]) -> None:
    """Write generated word problems. Each row is both a trajectory for SFT and a problem for RL or evaluation."""
    parser.add_argument("--count", "-n", type=positive, default=1000, help="the number of problems (default: 1000)")
    parser.add_argument(
        "--split", choices=["train", "test"], default="train", help="they share no question (default: train)"
    )
    parser.add_argument("--seed", type=int, default=0, help="the seed of the problems (default: 0)")
    _output_options(parser)
    args = parser.parse_args(argv)
    check_files([args.out], args.overwrite)
    solutions = itertools.islice(generator.generate(args.split, args.seed), args.count)
    with journal_of(args.out, None) as journal:
        records = journal.results(solutions, functools.partial(run_solutions, python=PythonTool()))
        job.emit(filter(None, progress("running code", args.count, records)), args.out)


def convert(parser: argparse.ArgumentParser, argv: list[str]) -> None:
    """Turn a data set's rows into trajectories."""
    _input_options(parser)
    parser.add_argument("--from", dest="layout", choices=list(LAYOUTS), help="default: told by the columns")
    parser.add_argument(
        "--format",
        choices=get_args(FormatName),
        help="chat: plain replies, parallel calls, the model's own syntax (default: chat, unless answers are boxed)",
    )
    _output_options(parser)
    parser.add_argument(
        "--holdout", type=positive, help="move random questions with this many rows to NAME.heldout.jsonl beside OUT"
    )
    parser.add_argument("--seed", type=int, default=0, help="the seed of the draw for --holdout (default: 0)")
    parser.add_argument("--keep-unsupported", action="store_true", help="multihop: keep rows without their evidence")
    parser.add_argument(
        "--tool-names", metavar="OLD=NEW,...", action="append", default=[], help="chats: such as run_code=python"
    )
    parser.add_argument(
        "--max-unusable",
        type=float,
        default=MAX_UNUSABLE,
        metavar="SHARE",
        help="the share of rows that may be malformed; they are dropped and counted (default: %(default)s)",
    )
    args, tools = parse_with(ToolSettings, parser, argv, hidden=["plugins"])
    options = {key: value for key, value in vars(args).items() if "." not in key}  # The dotted ones are in `tools`.
    options["columns"] = parse_pairs(",".join(args.columns), "--columns")
    options["tool_names"] = parse_pairs(",".join(args.tool_names), "--tool-names")
    job.convert(options.pop("file"), **options, python=tools.python, search=tools.search)


class _Labelling(Settings):
    judge: JudgeSettings | None = None
    """An LLM that returns to text the steps that a reader needs."""
    span: Span = Span()
    """The bounds of a span, in tokens."""


def annotate(parser: argparse.ArgumentParser, argv: list[str]) -> None:
    """Choose the latent spans of trajectories anew, by a base model's entropy. The output is model-labelled."""
    _input_options(parser)
    parser.add_argument("--model", required=True, help="the model that SFT will start from")
    _output_options(parser)
    level = parser.add_mutually_exclusive_group()
    level.add_argument("--share", type=float, default=0.5, help="the routine steps' latent share (default: 0.5)")
    level.add_argument("--threshold", type=float, help="or the highest mean entropy of a latent step, in nats")
    parser.add_argument("--max-length", type=positive, default=16384, help="drop rows with more tokens")
    parser.add_argument("--device", help="such as cuda:1 or cpu (default: a GPU, if there is one)")
    args, settings = parse_with(_Labelling, parser, argv, hidden=["span.exit_rule"])
    if not (0 < args.share <= 1 and 0 <= (args.threshold or 0) < math.inf):
        parser.error("--share must be above 0 and at most 1, and --threshold at least 0")
    check_files([args.out], args.overwrite, inputs=[args.file])
    rows = _rows(args)
    parse_trajectory(first := next(rows))  # A wrong file or a dead judge is found before the weights load.
    if judge := Judge(settings.judge) if settings.judge else None:
        judge("Reply with [].")

    from hybridlink.data.annotate import Annotator
    from hybridlink.model.checkpoint import load_model, locate

    annotator = Annotator(load_model(args.model, args.device), args.model, settings.span, args.max_length, judge)
    rows = iter(counting("measuring", itertools.chain([first], rows)))
    how = [fingerprint(models={args.model: locate(args.model)}), settings, args.max_length, args.threshold, args.share]
    with journal_of(args.out, how) as journal:
        job.emit(annotator.run(rows, args.file, args.threshold, args.share, journal), args.out)


def _input_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", help="a file, hf://datasets/OWNER/NAME/FILE, or a Hub data set's id")
    parser.add_argument("--config", help="the configuration of a Hub data set")
    parser.add_argument("--split", help="the split of a Hub data set")
    parser.add_argument(
        "--columns", metavar="OURS=YOURS,...", action="append", default=[], help="such as question=task,answer=a.b"
    )
    parser.add_argument(
        "--decimals",
        choices=get_args(Decimals),
        default="auto",
        help="a table's decimal mark; point keeps cells as typed",
    )
    parser.add_argument("--limit", type=positive, help="read the first rows only")


def _rows(args: argparse.Namespace) -> Iterator[Row]:
    columns = parse_pairs(",".join(args.columns), "--columns")
    return itertools.islice(read_rows(args.file, args.config, args.split, columns, args.decimals), args.limit)


def _output_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", type=_output, help="JSONL file (default: stdout)")
    parser.add_argument("--overwrite", action="store_true", help="replace --out if it exists")


def _output(text: str) -> Path:
    path = Path(text).expanduser()
    if path.is_dir() or path.suffix.lower() in (".csv", ".tsv", ".parquet", ".gz"):
        raise argparse.ArgumentTypeError(f"expected the name of a JSONL file, got {text!r}")
    return path
