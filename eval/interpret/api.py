"""This module has `hybridlink.audit`, and the loading that the audit shares with the inspector."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from eval.reports.audits import FORMAT_VERSION, describe
from eval.runner.api import folder_or_temporary
from eval.runner.options import RewardOptions
from eval.tasks.task import Task, check_environments, load_tasks
from hybridlink.config.loader import merge, validate
from hybridlink.data.fingerprint import fingerprint
from hybridlink.data.staging import Code, Data, Reward, Staging
from hybridlink.errors import InputError
from hybridlink.utils.digests import checkpoint_digest, weights_digest
from hybridlink.utils.files import write_json
from hybridlink.utils.journal import journal_of
from hybridlink.utils.results import Record
from rollout.options import Generation
from tools.environments.environments import open_environments

if TYPE_CHECKING:
    from eval.runner.in_memory import Runner
    from rollout.engine.async_engine import AsyncEngine


class InspectOptions(RewardOptions, Generation):
    """`inspect` and `audit` have these options."""


@dataclass(frozen=True)
class AuditResult:
    verdicts: dict[str, str]  # Each question, such as `used`, is answered with yes, no or unclear.
    results: dict[str, Record]  # Each intervention has its accuracy and its change from `intact`.
    record: Record = field(repr=False)  # This is what audit.json holds.

    def __str__(self) -> str:
        return describe(self.record)


def audit(
    model: str | os.PathLike[str],
    task: str | None = None,
    *,
    data: Data | None = None,
    environment: Code | Mapping[str, Code] | None = None,
    tools: Iterable[Code] | None = None,
    reward_functions: Reward | Iterable[Reward] = (),
    max_samples: int | None = None,
    control: str | os.PathLike[str] | None = None,
    swap_only: bool = False,
    out: str | os.PathLike[str] | None = None,
    **options: Any,
) -> AuditResult:
    """Test whether a model's thoughts matter. Every flag of `hybridlink audit` is a keyword argument."""
    with folder_or_temporary(out) as folder:
        staging = Staging(folder)
        options = merge(options, staging.tools(tools) | staging.environment(environment))
        options["reward_functions"] = staging.rewards(reward_functions)
        checked = validate(InspectOptions, options, "audit")
        source = None if data is None else staging.data(data, "data")
        paused = None if control is None else os.fspath(control)
        return run(os.fspath(model), task, source, max_samples, paused, swap_only, folder, checked)


def run(
    model: str,
    task_name: str | None,
    data: str | None,
    max_samples: int | None,
    control: str | None,
    swap_only: bool,
    out: Path | None,
    options: InspectOptions,
) -> AuditResult:
    task = load_problems(task_name, data, max_samples, options)

    from eval.interpret.audit import INTERVENTIONS, check_control, run_audit
    from hybridlink.model.checkpoint import locate

    if control:
        check_control(control, options)
    settings = options.model_dump(mode="json") | {"data": data, "max_samples": max_samples}
    folders = {name: locate(name) for name in (model, control) if name}
    problems = [task.name, task.scorer, *(problem.record() for problem in task.problems)]
    record = {"format_version": FORMAT_VERSION, "model": model, "task": task.name, "settings": settings}
    record |= {"fingerprint": weights_digest(folders[model]), "config_digest": checkpoint_digest(folders[model])}
    with journal_of(
        out and out / "audit.json", [fingerprint(options, folders), settings, problems], keep=True
    ) as journal:
        engine, runner = load_thinker(model, task, options)
        names = ("swapped",) if swap_only else INTERVENTIONS
        found = run_audit(engine, runner, journal, control, names)
        if out:
            checkpoint = os.path.relpath(folders[model].resolve(), out.resolve())
            write_json(out / "audit.json", record | {"checkpoint": checkpoint} | found)
    return AuditResult(found["verdicts"], found["results"], record | found)


def load_problems(name: str | None, data: str | None, limit: int | None, options: InspectOptions) -> Task:
    names, in_environment, rewarded = [name] if name else [], bool(options.environment), bool(options.reward_functions)
    task, *others = load_tasks(names, data, limit, for_environment=in_environment, for_rewards=rewarded)
    if others:
        raise InputError(f"--task {name} is a suite; name one benchmark")
    return task


def load_thinker(name: str, task: Task, options: InspectOptions) -> tuple[AsyncEngine, Runner]:
    """Load a model that thinks latently, alone or in a team, with its tools, environments and reward functions."""
    from eval.runner.in_memory import Runner
    from eval.runner.reward_functions import RewardFunctions
    from rollout.loading import open_engine, open_tools

    if environments := open_environments(options):
        check_environments(environments, [task], scored=not options.reward_functions)
    rewards = RewardFunctions(options.reward_functions, [task], environments)
    engine = open_engine(name, options)
    agent_config = engine.model.agent_config
    if not options.team and (not agent_config or agent_config.text_only):
        raise InputError(f"model {name} has no trained HybridLink, so it has no latent thoughts unless in a --team")
    return engine, Runner(task, options, open_tools(engine.model, options, environments), environments, rewards)
