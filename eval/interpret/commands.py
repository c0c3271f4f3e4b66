"""This module has the commands `hybridlink inspect` and `hybridlink audit`."""

from __future__ import annotations

import argparse
import os
from pathlib import Path
from typing import TYPE_CHECKING

from eval.reports.audits import FORMAT_VERSION, describe
from eval.reports.pages import check_page, write_page
from eval.runner.environment import agent_tools, check_environments
from eval.tasks.task import Task, load_task, load_tasks
from hybridlink.config.flags import parse_with
from hybridlink.data.fingerprint import fingerprint
from hybridlink.data.problems import Problem
from hybridlink.errors import InputError
from hybridlink.utils.console import log, positive, printable
from hybridlink.utils.digests import checkpoint_digest, weights_digest
from hybridlink.utils.files import write_json
from hybridlink.utils.journal import journal_of
from hybridlink.utils.published import public_name
from rollout.options import Generation
from tools.environments.environments import Environments, open_environments
from tools.settings import EnvironmentSettings

if TYPE_CHECKING:
    from rollout.engine.async_engine import AsyncEngine
    from rollout.envs.base import ToolEnvironment


class InspectOptions(EnvironmentSettings, Generation):
    pass


def inspect(parser: argparse.ArgumentParser, argv: list[str]) -> None:
    """Answer questions, or a task's problems, and show what each latent step says."""
    parser.add_argument("question", nargs="*")
    _add_arguments(parser, samples=20)
    parser.add_argument("--search", default="", help="show only episodes whose text, thoughts or flags hold this")
    parser.add_argument("--html", type=Path, help="write a page in place of the terminal view")
    parser.add_argument("--overwrite", action="store_true", help="let --html replace a file that is no page of ours")
    args, options = parse_with(InspectOptions, parser, argv, hidden=["text_only"])
    if bool(args.question) == bool(args.task or options.environment):
        parser.error("give either questions, or --task or --environment")
    if args.html:
        check_page(args.html, args.overwrite)
    asked = Task("questions", "qa", [Problem(str(index), text, ("",)) for index, text in enumerate(args.question)])
    environments = open_environments(options)
    task = asked if args.question else _task(args, environments)
    engine, tools = _load(args.model, options, environments)

    from eval.interpret.inspector import lines, view
    from eval.runner.in_memory import run_task
    from hybridlink.model.reading import ThoughtReader

    reader, views = ThoughtReader(engine.model), []
    method = "latent_mas" if options.team else "hybrid"
    outcomes = run_task(engine, tools, task, method, options, environments=environments)
    for outcome in outcomes:
        verdict = "" if task is asked else "right" if outcome.score == 1 else "wrong"
        if outcome.episode.failure or outcome.episode.reward is not None:
            verdict = outcome.episode.failure or f"reward {outcome.score:g}"
        question = outcome.episode.segments[0].text if environments else outcome.problem.question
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
    if not (args.task or options.environment):
        parser.error("give --task, or --environment")
    environments = open_environments(options)
    task = _task(args, environments)

    from eval.interpret.audit import INTERVENTIONS, check_control, run_audit
    from hybridlink.model.checkpoint import locate

    if args.control:
        check_control(args.control, options)
    out = args.out and args.out / "audit.json"
    settings = options.model_dump(mode="json") | {"data": args.data, "max_samples": args.max_samples}
    models = {name: locate(name) for name in (args.model, args.control) if name}
    problems = [task.name, task.scorer, *(problem.record() for problem in task.problems)]
    with journal_of(out, [fingerprint(options, models), settings, problems], keep=True) as journal:
        names = ("swapped",) if args.swap_only else INTERVENTIONS
        engine, tools = _load(args.model, options, environments)
        found = run_audit(engine, tools, environments, task, options, journal, args.control, names)
        print(printable(describe(found)))
        if out:
            labels = {"format_version": FORMAT_VERSION, "model": args.model, "task": task.name, "settings": settings}
            checkpoint = os.path.relpath(models[args.model].resolve(), args.out.resolve())
            write_json(
                out,
                labels
                | {
                    "fingerprint": weights_digest(models[args.model]),
                    "config_digest": checkpoint_digest(models[args.model]),
                    "checkpoint": checkpoint,
                }
                | found,
            )


def _add_arguments(parser: argparse.ArgumentParser, samples: int | None) -> None:
    parser.add_argument("--model", required=True, help="folder or Hub id")
    parser.add_argument("--task", help="as in `hybridlink eval`")
    parser.add_argument("--data", help="a local file with the task's problems")
    parser.add_argument("--max-samples", type=positive, default=samples, help=f"default: {samples or 'all'}")


def _task(args: argparse.Namespace, environments: Environments | None) -> Task:
    if not environments:
        return load_task(args.task, args.data, args.max_samples)
    task = load_tasks([args.task] if args.task else [], args.data, args.max_samples, for_environment=True)[0]
    check_environments(environments, [task])
    return task


def _load(name: str, options: Generation, environments: Environments | None) -> tuple[AsyncEngine, ToolEnvironment]:
    from rollout.loading import checked_tools, open_engine

    engine = open_engine(name, options)
    agent_config = engine.model.agent_config
    if not options.team and (not agent_config or agent_config.text_only):
        raise InputError(f"model {name} has no trained HybridLink, so it has no latent thoughts unless in a --team")
    tools = agent_tools(options, agent_config, environments)
    return engine, checked_tools(engine.model, tools, options.engine.tool_threads, environments)
