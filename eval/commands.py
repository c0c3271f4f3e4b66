"""This module has the commands `hybridlink eval` and `hybridlink compare`."""

import argparse
import json
from pathlib import Path
from typing import get_args

from eval import latentmas
from eval.reports.comparison import compare_runs, comparison_table
from eval.runner.api import Plan, folder_or_temporary, require_scored
from eval.runner.folder import EPISODES, SUMMARY, read_episodes
from eval.runner.methods import METHODS, TEAM_METHODS
from eval.runner.options import EvalOptions
from eval.tasks.benchmarks import BENCHMARKS, SCORER_TASKS, SUITES
from eval.tasks.task import LOCAL, Selection
from hybridlink.config.flags import parse_with
from hybridlink.data.io.readers import parse_pairs
from hybridlink.data.io.rows import Decimals
from hybridlink.data.sources import GENERATED
from hybridlink.errors import InputError
from hybridlink.utils.console import log, positive, printable
from hybridlink.utils.results import Record, results_page
from rollout.transcript import transcript


def evaluate(parser: argparse.ArgumentParser, argv: list[str]) -> None:
    """Measure accuracy and cost. Models, tasks and methods each take a list with commas, or several flags."""
    parser.add_argument(
        "--model", required=True, action="extend", type=_names, help="folders, Hub ids or endpoints, as URL#NAME"
    )
    named = {"benchmarks": [GENERATED, *BENCHMARKS], "suites": [*SUITES, LOCAL], "scorers, with --data": SCORER_TASKS}
    known = "; ".join(f"{kind}: {', '.join(names)}" for kind, names in named.items())
    parser.add_argument("--task", action="extend", type=_names, help=known)
    parser.add_argument("--data", help="the task's file or Hub id, or a folder with TASK/SPLIT.jsonl for each task")
    parser.add_argument(
        "--columns", metavar="OURS=YOURS,...", action="append", default=[], help="such as question=task,answer=a.b"
    )
    parser.add_argument("--decimals", choices=get_args(Decimals), default="auto", help="the decimal mark of a table")
    parser.add_argument("--config", help="of a Hub data set")
    parser.add_argument("--split", help="of a Hub data set or a folder (default: the benchmark's own)")
    parser.add_argument(
        "--method",
        action="extend",
        type=_names,
        help=f"{', '.join(METHODS)} (default: as the model was trained)",
    )
    parser.add_argument("--instruction", help="what `baseline` adds to each question (default: to box the answer)")
    parser.add_argument("--max-samples", type=positive, help="the first N problems only")
    parser.add_argument("--out", type=Path, help="folder for the results; an evaluation that is there is continued")
    parser.add_argument("--overwrite", action="store_true", help="discard the evaluation that is in --out")
    parser.add_argument("--log", action="store_true", help="print every episode, not just one")
    parser.epilog = (
        "The flags of the original LatentMAS are accepted too: --model_name, --prompt, --use_vllm and so on."
    )
    argv, original = latentmas.translate(parser, argv)
    args, options = parse_with(EvalOptions, parser, argv, hidden=["text_only"])
    models, names, methods = (list(dict.fromkeys(given or ())) for given in (args.model, args.task, args.method))
    part = Selection(args.config, args.split, parse_pairs(",".join(args.columns), "--columns") or None, args.decimals)
    with folder_or_temporary(args.out) as out:
        plan = Plan(models, names, methods, options)
        done = plan.run(args.data, part, args.max_samples, args.instruction, out, args.overwrite)
    results, runs = zip(*done, strict=True)
    shown = (
        [run.episodes[key] for run in runs for key in sorted(run.episodes)] if args.log else [runs[-1].episodes[0, 0]]
    )
    parts = [*map(_example, shown), results_page(results)]
    if comparisons := compare_runs([(run.label, run.episodes) for run in runs]):
        parts.append(comparison_table(comparisons))
    print(printable("\n\n".join(parts)))
    if args.out:
        log.info("Wrote %s", args.out / SUMMARY)
    for result, run in zip(results, runs, strict=True):
        if original or result["method"] in TEAM_METHODS:
            print(json.dumps(latentmas.summary_line(result, [*run.episodes.values()], args.split, options.seed)))
    require_scored(results, kept=bool(args.out))


def compare(parser: argparse.ArgumentParser, argv: list[str]) -> None:
    """Set each run against the first one on the same task, problem by problem."""
    parser.add_argument("folder", nargs="+", type=Path, help="the --out of an evaluation")
    parser.add_argument("--json", action="store_true", help="print one record for each pair")
    args = parser.parse_args(argv)
    runs = []
    for folder in args.folder:
        if not (folder / EPISODES).is_file():
            raise InputError(f"{folder}: no {EPISODES} there; name the --out of an evaluation")
        for label, episodes in read_episodes(folder / EPISODES).items():
            runs.append((label._replace(model=f"{folder}: {label.model}") if args.folder[1:] else label, episodes))
    if not (comparisons := compare_runs(runs)):
        raise InputError("no two runs there have scores for the same problems of a task")
    print("\n".join(map(json.dumps, comparisons)) if args.json else printable(comparison_table(comparisons)))


def _example(record: Record) -> str:
    if record["scorer"] == "reward":
        return f"{transcript(record)}\nReward: {record.get('environment_failure') or format(record['score'], 'g')}"
    verdict = f"Predicted: {record['prediction']}\nExpected: {record['answer']}\nScore: {record['score']:g}"
    return f"{transcript(record)}\n{verdict}"


def _names(text: str) -> list[str]:
    if names := [name.strip() for name in text.split(",") if name.strip()]:
        return names
    raise argparse.ArgumentTypeError("expected at least one name")
