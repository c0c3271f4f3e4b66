"""This module has the commands `hybridlink inspect` and `hybridlink audit`."""

import argparse
from pathlib import Path

from eval.interpret.api import InspectOptions, load_problems, load_thinker, run
from eval.reports.pages import check_page, write_page
from eval.tasks.task import Task
from hybridlink.config.flags import parse_with
from hybridlink.data.problems import Problem
from hybridlink.utils.console import log, positive, printable
from hybridlink.utils.published import public_name


def inspect(parser: argparse.ArgumentParser, argv: list[str]) -> None:
    """Answer questions, or a task's problems, and show what each latent step says."""
    parser.add_argument("question", nargs="*")
    _add_arguments(parser, samples=20)
    parser.add_argument("--search", default="", help="show only episodes whose text, thoughts or flags hold this")
    parser.add_argument("--html", type=Path, help="write a page in place of the terminal view")
    parser.add_argument("--overwrite", action="store_true", help="let --html replace a file that is no page of ours")
    args, options = parse_with(InspectOptions, parser, argv, hidden=["text_only"])
    if bool(args.question) == bool(args.task or options.environment or options.reward_functions):
        parser.error("give either questions, or --task, --environment or --reward-functions")
    if args.html:
        check_page(args.html, args.overwrite)
    asked = Task("questions", "qa", [Problem(str(index), text, ("",)) for index, text in enumerate(args.question)])
    task = asked if args.question else load_problems(args.task, args.data, args.max_samples, options)
    engine, runner = load_thinker(args.model, task, options)

    from eval.interpret.inspector import lines, view
    from hybridlink.model.reading import ThoughtReader

    reader, views = ThoughtReader(engine.model), []
    outcomes = runner.run(engine, "thoughts")
    for outcome in outcomes:
        verdict = "" if task is asked else "right" if outcome.score == 1 else "wrong"
        if outcome.episode.failure or outcome.episode.reward is not None:
            verdict = outcome.episode.failure or f"reward {outcome.score:g}"
        question = outcome.episode.segments[0].text if options.environment else outcome.problem.question
        views.append(view(question, outcome.episode, verdict, reader, engine.model.renderer))
    views = [shown for shown in views if args.search.lower() in shown.searchable]
    if args.html:
        write_page(args.html, "inspect.html", title=f"Thoughts of {public_name(args.model)}", views=views)
    else:
        print(printable("\n\n".join("\n".join(lines(shown)) for shown in views)))
    log.info("%d of %d episodes%s", len(views), len(outcomes), f" are in {args.html}" if args.html else "")


def audit(parser: argparse.ArgumentParser, argv: list[str]) -> None:
    """Test whether a model's thoughts matter, by replacing them and measuring the accuracy that is left."""
    _add_arguments(parser, samples=None)
    parser.add_argument("--out", type=Path, help="folder for audit.json")
    parser.add_argument("--control", metavar="MODEL", help="the same recipe trained with `pause_tokens: true`")
    parser.add_argument("--swap-only", action="store_true", help="run one intervention of the seven: `swapped`")
    args, options = parse_with(InspectOptions, parser, argv, hidden=["text_only"])
    problems = args.task, args.data, args.max_samples
    print(printable(str(run(args.model, *problems, args.control, args.swap_only, args.out, options))))


def _add_arguments(parser: argparse.ArgumentParser, samples: int | None) -> None:
    parser.add_argument("--model", required=True, help="folder or Hub id")
    parser.add_argument("--task", help="as in `hybridlink eval`")
    parser.add_argument("--data", help="a local file with the task's problems")
    parser.add_argument("--max-samples", type=positive, default=samples, help=f"default: {samples or 'all'}")
