"""This module has the commands `hybridlink compress` and `hybridlink data distill`."""

import argparse
import shlex
from pathlib import Path

from pydantic import BaseModel

from eval.tasks.task import Selection, load_task, training_part
from hybridlink.config.flags import parse_with
from hybridlink.config.loader import load_config
from hybridlink.data.io.readers import parse_pairs
from hybridlink.errors import InputError
from hybridlink.utils.console import positive, printable
from hybridlink.utils.outputs import check_files
from hybridlink_compress.api import run
from hybridlink_compress.options import UNUSED_KEYS, CompressOptions, DistillOptions
from hybridlink_compress.prompts import Prompts

_SFT = "--sft."


class _SftKeys(BaseModel, extra="allow"):
    """These keys are checked only once they lie over the defaults of `compress`."""


def compress(parser: argparse.ArgumentParser, argv: list[str]) -> None:
    """Teach a chat model to answer your prompts in fewer forward passes, and say what to deploy. It needs no labels."""
    parser.add_argument("--model", required=True, help="a chat model: a folder or a Hub id")
    parser.add_argument(
        "--data", help="the prompts, with or without answers: a file, a Hub id or a folder of benchmarks"
    )
    parser.add_argument("--out", required=True, type=Path, help="folder for everything; the same command resumes")
    parser.add_argument(
        "--task", help="a scorer or a benchmark, as in `eval` (default: the scorer that fits the answers)"
    )
    parser.add_argument("--test", help="a file or a benchmark to test on, in place of held-out prompts")
    parser.add_argument("--test-data", help="that benchmark's file or folder (default: the Hub)")
    parser.add_argument("--instruction", help="a line to add to every prompt, which you then send in use too")
    parser.add_argument("--sft-config", type=Path, help="a YAML file with keys of `sft`; --sft.KEY VALUE sets one")
    parser.add_argument("--overwrite", action="store_true", help="train and measure anew; sampled replies are kept")
    _add_selection(parser)
    words, sft_flags = [*argv], []
    while flag := next((word for word in words if word.startswith(_SFT)), None):
        start = words.index(flag)
        has_value = "=" not in flag and words[start + 1 :] and not words[start + 1].startswith("--")
        sft_flags += [f"--{flag.removeprefix(_SFT)}", *words[start + 1 : start + 1 + bool(has_value)]]
        del words[start : start + 1 + bool(has_value)]
    args, options = parse_with(CompressOptions, parser, words, hidden=UNUSED_KEYS)
    sft = load_config(_SftKeys, args.sft_config, sft_flags).model_dump()
    prompts = Prompts(args.data, args.task, _selection(args), args.instruction, args.test, args.test_data)
    result = run(args.model, prompts, args.out, options, sft, args.overwrite)
    served = {"hybrid": [result.final], "verified": [result.verified], "ngram": [args.model, "--draft", "ngram"]}
    print(printable(str(result)))
    if result.deploy in served:
        print(f"  hybridlink serve --model {shlex.join(map(str, served[result.deploy]))}")


def distill(parser: argparse.ArgumentParser, argv: list[str]) -> None:
    """Sample a chat model's own reasoning and tool calls, keep the right episodes, and label their latent spans."""
    parser.add_argument("file", help="the problems: a file, a Hub data set's id, or a folder of benchmarks")
    parser.add_argument("--model", required=True, help="folder or Hub id")
    parser.add_argument("--out", required=True, type=Path, help="JSONL file; the same command resumes")
    parser.add_argument("--overwrite", action="store_true", help="replace --out; its samples are kept and used again")
    parser.add_argument("--task", default="math", help="a scorer or a benchmark, as in `eval` (default: math)")
    parser.add_argument("--limit", type=positive, help="the first N problems only")
    parser.add_argument("--instruction", help="added to each question (default: to box the answer, or for chats none)")
    _add_selection(parser)
    args, options = parse_with(DistillOptions, parser, argv, hidden=UNUSED_KEYS)
    if options.samples > 1 and not options.temperature:
        parser.error("with --temperature 0 all samples of a problem would be the same; pass --samples 1")
    if args.out.suffix.lower() in (".csv", ".tsv", ".parquet", ".gz"):
        parser.error(f"--out: expected the name of a JSONL file, got {str(args.out)!r}")
    part = training_part(args.task, args.file, _selection(args))
    uses = bool(options.environment), bool(options.reward_functions)
    instruction = "" if args.instruction is None and options.runs_user_code else args.instruction
    task = load_task(args.task, args.file, args.limit, instruction, part, *uses)
    if not options.runs_user_code and (talks := [problem.id for problem in task.problems if problem.history]):
        raise InputError(f"{args.file}: problem {talks[0]} has earlier turns; only single questions are distilled")
    check_files([args.out], args.overwrite, inputs=[task.source])

    from hybridlink_compress.distill import write_right_episodes

    write_right_episodes(args.model, task, options, args.out)


def _add_selection(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", help="of a Hub data set")
    parser.add_argument("--split", help="of a Hub data set or a folder (default: train)")
    parser.add_argument(
        "--columns", metavar="OURS=YOURS,...", action="append", default=[], help="such as question=task"
    )


def _selection(args: argparse.Namespace) -> Selection:
    return Selection(args.config, args.split, parse_pairs(",".join(args.columns), "--columns") or None)
