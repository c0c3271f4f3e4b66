"""`hybridlink data distill`."""

import argparse
from collections import Counter
from pathlib import Path

from eval.distill.options import DistillOptions
from eval.tasks.task import Selection, load_task
from hybridlink.config.flags import parse_with
from hybridlink.config.generation import Span
from hybridlink.data.io import hub
from hybridlink.data.io.readers import parse_pairs
from hybridlink.data.toolbox import build_tools
from hybridlink.errors import InputError
from hybridlink.markup import LATENT
from hybridlink.utils.console import log, positive, progress
from hybridlink.utils.files import write_jsonl
from hybridlink.utils.journal import journal_of
from rollout.teams.roster import TeamOptions

_FREE_KEYS = {"share", "span", "backend", "vllm", "engine", "device", "dtype"}  # a resumed job may change these


def distill(parser: argparse.ArgumentParser, argv: list[str]) -> None:
    """Sample a chat model's own reasoning and tool calls, keep the right episodes, and label their latent spans."""
    parser.add_argument("file", help="the problems: a file, a Hub data set's id, or a folder of benchmarks")
    parser.add_argument("--model", required=True, help="folder or Hub id")
    parser.add_argument("--out", required=True, type=Path, help="JSONL file; the same command resumes")
    parser.add_argument("--task", default="math", help="a scorer or a benchmark, as in `eval` (default: math)")
    parser.add_argument("--config", help="of a Hub data set")
    parser.add_argument("--split", help="of a Hub data set or a folder (default: train)")
    parser.add_argument(
        "--columns", metavar="OURS=YOURS,...", action="append", default=[], help="such as question=task"
    )
    parser.add_argument("--limit", type=positive, help="the first N problems only")
    parser.add_argument("--instruction", help="what is added to each question (default: to box the answer)")
    args, options = parse_with(DistillOptions, parser, argv, hidden=["text_only", "density", *TeamOptions.model_fields])
    if unused := sorted(options.model_fields_set & {*TeamOptions.model_fields}):
        parser.error(f"--{unused[0].replace('_', '-')} is an option of teams, which are not distilled")
    if options.text_only or options.density:
        parser.error("episodes are sampled as text, so --text-only and --density have no effect")
    if options.samples > 1 and not options.temperature:
        parser.error("with --temperature 0 all samples of a problem would be the same; pass --samples 1")
    if args.out.is_dir() or args.out.suffix.lower() in (".csv", ".tsv", ".parquet", ".gz"):
        parser.error(f"--out: expected the name of a JSONL file, got {str(args.out)!r}")
    split = args.split or ("train" if Path(args.file).is_dir() or hub.is_data_set(args.file) else None)
    part = Selection(args.config, split, parse_pairs(",".join(args.columns), "--columns") or None)
    task = load_task(args.task, args.file, args.limit, args.instruction, part)
    if talks := [problem.id for problem in task.problems if problem.history]:
        raise InputError(f"{args.file}: problem {talks[0]} has earlier turns; only single questions are distilled")
    if args.out.resolve() == Path(task.source or args.file).expanduser().resolve():
        raise InputError(f"--out would replace the input file {args.out}")
    bounds = options.span.applied_to(Span())

    from eval.distill.sampling import Distiller
    from eval.distill.traces import label
    from hybridlink.model.checkpoint import fingerprint, locate, read_agent_config
    from rollout.loading import load_engine

    folder = locate(args.model)
    trained_with = agent_config.tools if (agent_config := read_agent_config(folder)) else ()
    tools = build_tools(trained_with if options.tools is None else options.tools, options, options.tools is None)
    settings = [fingerprint(folder), options.model_dump(mode="json", exclude=_FREE_KEYS), task.name, task.instruction]
    with journal_of(args.out, settings) as journal:
        engine = load_engine(folder, options, with_tools=False)
        engine.use_tools(tools)
        stream = journal.results(enumerate(task.problems), Distiller(engine, task, options).results)
        results = [*progress("sampling", len(task.problems), stream)]
        counts = sum((Counter(result["counts"]) for result in results), Counter[str]())
        report = f"{counts.total()} episodes: " + ", ".join(f"{count} {what}" for what, count in counts.most_common())
        if not (traces := [trace for result in results for trace in result["traces"]]):
            raise InputError(f"{args.file}: no episode can be kept; try more --samples or a higher --budget. {report}")
        rows = label(traces, options.share, bounds, engine.model.renderer, args.model)
        if not (latent := sum(any(LATENT in step["assistant"] for step in row["rounds"]) for row in rows)):
            advice = "raise --share, lower --span.min-steps, or ask for reasoning in --instruction"
            raise InputError(f"{args.file}: no step became latent; {advice}. {report}")
        write_jsonl(args.out, rows)
    solved = sum(bool(result["traces"]) for result in results)
    log.info("%s.", report)
    message = "Wrote %s: %d model-labelled rows, for %d of %d problems; %d have a latent span."
    log.info(message, args.out, len(rows), solved, len(results), latent)
