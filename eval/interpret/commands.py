"""`hybridlink inspect` and `hybridlink audit`."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from eval.reports.pages import write_page
from eval.runner.environment import agent_tools, check_environments
from eval.tasks.task import Task, load_task, load_tasks
from hybridlink.config.flags import parse_with
from hybridlink.data.problems import Problem
from hybridlink.errors import InputError
from hybridlink.utils.console import log, positive, printable
from hybridlink.utils.files import write_json
from hybridlink.utils.journal import journal_of
from rollout.options import Generation, parse_with_generation
from tools.environments.environments import Environments, open_environments
from tools.settings import EnvironmentSettings

if TYPE_CHECKING:
    from rollout.envs.loop import AgentLoop


class InspectOptions(EnvironmentSettings, Generation):
    pass


def inspect(parser: argparse.ArgumentParser, argv: list[str]) -> None:
    """Answer questions, or a task's problems, and show what each latent step says."""
    parser.add_argument("question", nargs="*")
    _add_arguments(parser, samples=20)
    parser.add_argument("--search", default="", help="show only episodes whose text, thoughts or flags hold this")
    parser.add_argument("--html", type=Path, help="write a page in place of the terminal view")
    args, options = parse_with(InspectOptions, parser, argv, hidden=["text_only"])
    if bool(args.question) == bool(args.task or options.environment):
        parser.error("give either questions, or --task or --environment")
    asked = Task("questions", "qa", [Problem(str(index), text, ("",)) for index, text in enumerate(args.question)])
    task, environments = asked, open_environments(options)
    if environments:
        task = load_tasks([args.task] if args.task else [], args.data, args.max_samples, for_environment=True)[0]
        check_environments(environments, [task])
    elif args.task:
        task = load_task(args.task, args.data, args.max_samples)
    engine = _engine(args.model, options, environments)

    from eval.interpret.inspector import lines, view
    from eval.runner.in_memory import run_task
    from hybridlink.model.reading import ThoughtReader

    reader, views = ThoughtReader(engine.model), []
    outcomes = run_task(engine, task, "latent_mas" if options.team else "hybrid", options, environments=environments)
    for outcome in outcomes:
        verdict = "" if task is asked else "right" if outcome.score == 1 else "wrong"
        if outcome.episode.failure or outcome.episode.reward is not None:
            verdict = outcome.episode.failure or f"reward {outcome.score:g}"
        question = outcome.episode.segments[0].text if environments else outcome.problem.question
        views.append(view(question, outcome.episode, verdict, reader, engine.model.renderer))
    views = [one for one in views if args.search.lower() in one.searchable]
    if args.html:
        write_page(args.html, "inspect.html", title=f"Thoughts of {args.model}", views=views)
    else:
        print(printable("\n\n".join("\n".join(lines(one)) for one in views)))
    log.info("%d of %d episodes%s", len(views), len(outcomes), f" are in {args.html}" if args.html else "")


def audit(parser: argparse.ArgumentParser, argv: list[str]) -> None:
    """Test whether a model's thoughts matter, by replacing them and measuring the accuracy that is left."""
    _add_arguments(parser, samples=None)
    parser.add_argument("--out", type=Path, help="folder for audit.json")
    parser.add_argument("--control", metavar="MODEL", help="the same recipe trained with `pause_tokens: true`")
    parser.add_argument("--swap-only", action="store_true", help="run one intervention of the seven: `swapped`")
    args, options = parse_with_generation(parser, argv, hidden=["text_only"])
    if not args.task:
        parser.error("--task is required")
    task = load_task(args.task, args.data, args.max_samples)

    from eval.interpret.audit import FORMAT_VERSION, INTERVENTIONS, check_control, describe, run_audit
    from hybridlink.model.checkpoint import fingerprint, locate

    if args.control:
        check_control(args.control, options)
    out = args.out and args.out / "audit.json"
    settings = options.model_dump(mode="json") | {"data": args.data, "max_samples": args.max_samples}
    weights = [fingerprint(locate(name)) for name in (args.model, args.control) if name]
    with journal_of(out, [*weights, settings, task]) as journal:
        names = ("swapped",) if args.swap_only else INTERVENTIONS
        found = run_audit(_engine(args.model, options), task, options, journal, args.control, names)
        print(printable(describe(found)))
        if out:
            labels = {"format_version": FORMAT_VERSION, "model": args.model, "task": task.name, "settings": settings}
            write_json(out, labels | found)


def _add_arguments(parser: argparse.ArgumentParser, samples: int | None) -> None:
    parser.add_argument("--model", required=True, help="folder or Hub id")
    parser.add_argument("--task", help="as in `hybridlink eval`")
    parser.add_argument("--data", help="a local file with the task's problems")
    parser.add_argument("--max-samples", type=positive, default=samples, help=f"default: {samples or 'all'}")


def _engine(name: str, options: Generation, environments: Environments | None = None) -> AgentLoop:
    from rollout.loading import load_engine

    engine = load_engine(name, options, with_tools=False)
    trained_with = engine.model.agent_config.tools if engine.model.agent_config else ()
    engine.use_tools(agent_tools(options, trained_with, environments))
    if not options.team and (not engine.model.agent_config or engine.model.agent_config.text_only):
        raise InputError(f"model {name} has no trained HybridLink, so it has no latent thoughts unless in a --team")
    return engine
