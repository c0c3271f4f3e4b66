"""`hybridlink data ...`"""

import argparse
import functools
import itertools
import json
import math
import os
import random
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, get_args

from tqdm import tqdm

from hybridlink.config.flags import parse_with
from hybridlink.config.generation import Span
from hybridlink.config.loader import Settings
from hybridlink.data import generator
from hybridlink.data.conversion import Record
from hybridlink.data.convert.layouts import LAYOUTS, Options, convert_rows, detect_format
from hybridlink.data.convert.report import reported
from hybridlink.data.fingerprint import fingerprint
from hybridlink.data.io.readers import parse_pairs, read_rows, scan_rows
from hybridlink.data.io.rows import MAX_UNUSABLE, Decimals
from hybridlink.data.llm_judge import Judge, JudgeSettings
from hybridlink.data.problems import ANSWER_COLUMNS, parse_problem
from hybridlink.data.trajectories import is_trajectory, parse_trajectory
from hybridlink.data.worked import run_solutions
from hybridlink.errors import InputError
from hybridlink.markup import FormatName
from hybridlink.utils.console import positive, progress
from hybridlink.utils.files import write_jsonl, write_text
from hybridlink.utils.journal import journal_of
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
    parser.add_argument("--count", "-n", type=positive, default=1000, help="of problems (default: 1000)")
    parser.add_argument(
        "--split", choices=["train", "test"], default="train", help="they share no question (default: train)"
    )
    parser.add_argument("--seed", type=int, default=0, help="of the problems (default: 0)")
    parser.add_argument("--out", type=_output, help="JSONL file (default: stdout)")
    args = parser.parse_args(argv)
    solutions = itertools.islice(generator.generate(args.split, args.seed), args.count)
    with journal_of(args.out, None) as journal:
        records = journal.results(solutions, functools.partial(run_solutions, python=PythonTool()))
        _emit(filter(None, progress("running code", args.count, records)), args.out)


def convert(parser: argparse.ArgumentParser, argv: list[str]) -> None:
    """Turn a data set's rows into trajectories."""
    _input_options(parser)
    parser.add_argument("--from", dest="layout", choices=list(LAYOUTS), help="default: told by the columns")
    parser.add_argument(
        "--format",
        choices=get_args(FormatName),
        help="chat: plain replies, parallel calls, the model's own syntax (default: paper, unless the rows need chat)",
    )
    parser.add_argument("--out", type=_output, help="JSONL file (default: stdout)")
    parser.add_argument(
        "--holdout", type=positive, help="put this many random rows in OUT's sibling, NAME.heldout.jsonl"
    )
    parser.add_argument("--seed", type=int, default=0, help="of the draw for --holdout (default: 0)")
    parser.add_argument("--keep-unsupported", action="store_true", help="multihop: keep rows without their evidence")
    parser.add_argument(
        "--tool-names", metavar="OLD=NEW,...", action="append", default=[], help="chats: such as run_code=python"
    )
    parser.add_argument(
        "--max-unusable",
        type=float,
        default=MAX_UNUSABLE,
        metavar="SHARE",
        help="of the rows, that may be malformed; they are dropped and counted (default: %(default)s)",
    )
    args, tools = parse_with(ToolSettings, parser, argv, hidden=["plugins"])
    if args.holdout and not args.out:
        parser.error("--holdout needs --out")
    if not 0 <= args.max_unusable < 1:
        parser.error("--max-unusable must be at least 0 and below 1")
    heldout = args.out.with_suffix(".heldout.jsonl") if args.holdout else None
    _protect([args.file, tools.search.corpus], [args.out, heldout])
    options = Options(tools, parse_pairs(",".join(args.tool_names), "--tool-names"), args.keep_unsupported)
    rows = _rows(args, scan_rows)
    form, rows = (args.format, rows) if args.format else detect_format(rows)
    work = functools.partial(convert_rows, layout=args.layout, options=options, form=form)
    with journal_of(args.out, [args.layout, options, _changed(tools.search.corpus), form]) as journal:
        results = _ticking("converting", journal.results(enumerate(rows), work))
        records = reported(results, args.file, args.holdout or 0, args.max_unusable)
        if heldout:
            _write_apart(records, args.out, heldout, args.holdout, args.seed)
        else:
            _emit(records, args.out)


def _write_apart(records: Iterable[Record], out: Path, heldout: Path, size: int, seed: int) -> None:
    with tempfile.TemporaryFile("w+", dir=out.parent) as spool:  # the draw needs the number of rows
        count = sum(bool(spool.write(json.dumps(record) + "\n")) for record in records)
        held = set(random.Random(seed).sample(range(count), size))
        for path in (heldout, out):
            spool.seek(0)
            write_text(path, (line for index, line in enumerate(spool) if (index in held) == (path == heldout)))


def _changed(file: str | None) -> int | None:
    return os.stat(file).st_mtime_ns if file and os.path.exists(file) else None


class _Labelling(Settings):
    judge: JudgeSettings | None = None
    """An LLM that returns to text the steps that a reader needs."""
    span: Span = Span()
    """The bounds of a span, in tokens."""


def annotate(parser: argparse.ArgumentParser, argv: list[str]) -> None:
    """Choose the latent spans of trajectories anew, by a base model's entropy. The output is model-labelled."""
    _input_options(parser)
    parser.add_argument("--model", required=True, help="the model that SFT will start from")
    parser.add_argument("--out", type=_output, help="JSONL file (default: stdout)")
    level = parser.add_mutually_exclusive_group()
    level.add_argument("--share", type=float, default=0.5, help="of the routine steps, to make latent (default: 0.5)")
    level.add_argument("--threshold", type=float, help="or the highest mean entropy of a latent step, in nats")
    parser.add_argument("--max-length", type=positive, default=16384, help="drop rows with more tokens")
    parser.add_argument("--device", help="such as cuda:1 or cpu (default: a GPU, if there is one)")
    args, settings = parse_with(_Labelling, parser, argv, hidden=["span.exit_rule"])
    if not (0 < args.share <= 1 and 0 <= (args.threshold or 0) < math.inf):
        parser.error("--share must be above 0 and at most 1, and --threshold at least 0")
    if "exit_rule" in settings.span.model_fields_set:
        parser.error("--span.exit-rule has no effect on labelling; give it to `sft`")
    _protect([args.file], [args.out])
    rows = _rows(args)
    parse_trajectory(first := next(rows))  # a wrong file or a dead judge shows before the weights are loaded
    if judge := Judge(settings.judge) if settings.judge else None:
        judge("Reply with [].")

    from hybridlink.data.annotate import Annotator
    from hybridlink.model.checkpoint import load_model, locate

    annotator = Annotator(load_model(args.model, args.device), args.model, settings.span, args.max_length, judge)
    rows = iter(_ticking("measuring", itertools.chain([first], rows)))
    how = [fingerprint(models={args.model: locate(args.model)}), settings, args.max_length, args.threshold, args.share]
    with journal_of(args.out, how) as journal:
        _emit(annotator.run(rows, args.file, args.threshold, args.share, journal), args.out)


def _input_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", help="a file, hf://datasets/OWNER/NAME/FILE, or a Hub data set's id")
    parser.add_argument("--config", help="of a Hub data set")
    parser.add_argument("--split", help="of a Hub data set")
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


def _rows(args: argparse.Namespace, read: Callable[..., Iterator[Any]] = read_rows) -> Iterator[Any]:
    columns = parse_pairs(",".join(args.columns), "--columns")
    return itertools.islice(read(args.file, args.config, args.split, columns, args.decimals), args.limit)


def _output(text: str) -> Path:
    path = Path(text).expanduser()
    if path.is_dir() or path.suffix.lower() in (".csv", ".tsv", ".parquet", ".gz"):
        raise argparse.ArgumentTypeError(f"expected the name of a JSONL file, got {text!r}")
    return path


def _protect(inputs: list[str | Path | None], outputs: list[Path | None]) -> None:
    taken = {Path(path).expanduser().resolve() for path in inputs if path}
    if clash := [path for path in outputs if path and path.resolve() in taken]:
        raise InputError(f"--out would replace the input file {clash[0]}")


def _ticking(label: str, items: Iterable) -> tqdm:
    """A count of the rows so far. Their number is not known in advance."""
    return tqdm(items, label, unit=" rows", delay=2, mininterval=0.2 if sys.stderr.isatty() else 30)


def _emit(records: Iterable[Record], out: Path | None) -> None:
    if out:
        write_jsonl(out, records)
        return
    for record in records:
        print(json.dumps(record))
