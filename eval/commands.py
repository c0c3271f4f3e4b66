"""`hybridlink eval`"""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from eval.tasks import Task, load_task
from hybridlink.console import log, positive, printable
from hybridlink.errors import InputError, suggest
from hybridlink.files import write_json, write_jsonl
from hybridlink.results import FORMAT_VERSION, results_table
from hybridlink.toolbox import sandbox_name
from rollout.options import Generation, parse_with_generation

METHODS = ("hybrid", "text", "baseline")

Record = dict[str, Any]


def evaluate(parser: argparse.ArgumentParser, argv: list[str]) -> None:
    """Measure accuracy and cost. Models, tasks and methods each take a list with commas."""
    parser.add_argument("--model", required=True, type=_names, help="folders or Hub ids")
    parser.add_argument("--task", required=True, type=_names, help="generated, svamp, gsm8k; or math, choice, qa")
    parser.add_argument("--data", help="a local file with the task's problems")
    parser.add_argument(
        "--method", type=_names, help=f"{', '.join(METHODS)} (default: what each model was trained for)"
    )
    parser.add_argument("--instruction", help="what `baseline` adds to each question (default: to box the answer)")
    parser.add_argument("--max-samples", type=positive, help="the first N problems only")
    parser.add_argument("--out", type=Path, help="folder for summary.json and episodes.jsonl")
    args, options = parse_with_generation(parser, argv)
    for method in args.method or ():
        if method not in METHODS:
            raise InputError(f"--method: no method is called {method!r}; {suggest(method, METHODS)}")
    if args.data and len(args.task) > 1:
        parser.error("--data goes with a single --task")
    if options.text_only:
        parser.error("use --method text in place of --text-only, so that the results are labelled as such")
    tasks = [load_task(name, args.data, args.max_samples, args.instruction) for name in args.task]
    if args.out:
        args.out.mkdir(parents=True, exist_ok=True)

    settings = options.model_dump(mode="json") | {"backend": "hf", "data": args.data, "max_samples": args.max_samples}
    results: list[Record] = []
    episodes: list[Record] = []
    for result, records in _runs(args.model, args.method or [None], tasks, options):
        results.append(result)
        episodes += records
        if args.out:  # after each run, so that a failure in the next loses nothing
            write_jsonl(args.out / "episodes.jsonl", episodes)
            write_json(
                args.out / "summary.json", {"format_version": FORMAT_VERSION, "settings": settings, "results": results}
            )
    print(printable(_example(records[0])), results_table(results), sep="\n\n")
    if args.out:
        log.info("Wrote %s", args.out / "summary.json")


def _runs(
    models: list[str], methods: list[str | None], tasks: list[Task], options: Generation
) -> Iterator[tuple[Record, list[Record]]]:
    from eval.runner import choose_method, run_task, summarise
    from hybridlink.model.checkpoint import fingerprint, load_model, locate, read_profile
    from rollout.engine import Engine

    # Whatever can be refused is refused before the first model runs.
    plans = []
    for name in models:
        profile = read_profile(locate(name, weights=False))
        tools = options.build_tools(profile.tools) if profile else []
        plans.append((name, tools, [choose_method(method, profile, name) for method in methods]))

    for name, tools, chosen in plans:
        model, weights = load_model(name, options.device), fingerprint(locate(name))
        for method in chosen:
            engine = Engine(model, [] if method == "baseline" else tools, options.engine)
            span = engine.span_for(options.rules).model_dump() if method == "hybrid" else None
            how = {"span": span, "sandbox": sandbox_name(engine.tools.values()), "device": str(model.device)}
            how |= {"dtype": str(model.head.weight.dtype).removeprefix("torch."), "fingerprint": weights}
            for task in tasks:
                outcomes, seconds = run_task(
                    engine, task, method, options.rules, options.sampling, options.seed, options.system_prompt
                )
                labels = {"model": name, "task": task.name, "method": method}
                result = labels | summarise(outcomes, seconds) | {"scorer": task.scorer} | how
                result["instruction"] = task.instruction if method == "baseline" else None
                yield result, [labels | outcome.record() for outcome in outcomes]
        del model, engine


def _example(record: Record) -> str:
    output = record["output"]
    for span in record["spans"]:
        output = output.replace("<latent></latent>", f"<latent>[{span['steps']} steps]</latent>", 1)
    return f"Question: {record['question']}\n{output}\nExpected: {record['answer']}"


def _names(text: str) -> list[str]:
    if names := [name.strip() for name in text.split(",") if name.strip()]:
        return names
    raise argparse.ArgumentTypeError("expected at least one name")
