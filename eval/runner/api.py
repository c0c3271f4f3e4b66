"""This module plans an evaluation, for the command and for `hybridlink.evaluate`."""

import html
import os
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from eval.runner.folder import Run, open_folder
from eval.runner.methods import DRAFT_METHODS, ENDPOINT, METHODS, NAMED_DRAFTS, check_team
from eval.runner.options import EndpointSettings, EvalOptions
from eval.tasks.task import Selection, load_tasks
from hybridlink.config.loader import merge, validate
from hybridlink.data.staging import Code, Data, Reward, Staging
from hybridlink.errors import InputError, RunStopped, suggest
from hybridlink.utils.results import Record, result_rows, results_table
from tools.settings import URL_PREFIXES


@dataclass(frozen=True)
class EvalResult:
    """This is the result of one model on one task. Its counts are means over the episodes."""

    accuracy: float  # With an environment, this is the mean reward.
    ci95: tuple[float, float]
    forward_passes: float | None  # An endpoint may not report this count, or `kv_positions`.
    seconds: float
    summary: Record = field(repr=False)  # This is the result's entry in summary.json.
    episodes: list[Record] = field(repr=False)  # These are the result's lines of episodes.jsonl.

    @property
    def kv_positions(self) -> float | None:
        return self.summary["kv_positions"]

    def __str__(self) -> str:
        return results_table([self.summary])

    def _repr_html_(self) -> str:
        pairs = zip(*result_rows([self.summary]), strict=True)
        rows = (f"<tr><th>{html.escape(name)}</th><td>{html.escape(cell)}</td></tr>" for name, cell in pairs)
        return f"<table>{''.join(rows)}</table>"


def evaluate(
    model: str | os.PathLike[str],
    task: str | None = None,
    *,
    data: Data | None = None,
    method: str | None = None,
    environment: Code | Mapping[str, Code] | None = None,
    tools: Iterable[Code] | None = None,
    reward_functions: Reward | Iterable[Reward] = (),
    columns: dict[str, str] | None = None,
    config: str | None = None,
    split: str | None = None,
    instruction: str | None = None,
    max_samples: int | None = None,
    out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    **options: Any,
) -> EvalResult:
    """Measure accuracy and cost on a benchmark, on `data` with a scorer such as `math`, or in an environment.

    Every flag of `hybridlink eval` is a keyword argument. With `out` the results are kept, and the same call resumes.
    """
    with folder_or_temporary(out) as folder:
        staging = Staging(folder)
        options = merge(options, staging.tools(tools) | staging.environment(environment))
        options["reward_functions"] = staging.rewards(reward_functions)
        checked = validate(EvalOptions, options, "evaluate")
        source = None if data is None else staging.data(data, "data")
        plan = Plan([os.fspath(model)], [task] if task else [], [method] if method else [], checked)
        part = Selection(config, split, columns)
        ((result, run),) = plan.run(source, part, max_samples, instruction, folder, overwrite, from_python=True)
    require_scored([result], kept=out is not None)
    episodes = [run.episodes[key] for key in sorted(run.episodes)]
    low, high = result["ci95"]
    return EvalResult(result["accuracy"], (low, high), result["forward_passes"], result["seconds"], result, episodes)


@dataclass(frozen=True)
class Plan:
    """A plan runs every model on every task, by every method."""

    models: list[str]
    tasks: list[str]
    methods: list[str]  # If there is none, each model runs as it was trained.
    options: EvalOptions

    def run(
        self,
        data: str | None,
        part: Selection,
        max_samples: int | None,
        instruction: str | None,
        out: Path,
        overwrite: bool,
        from_python: bool = False,
    ) -> list[tuple[Record, Run]]:
        options = self.options
        urls = [model for model in self.models if model.lower().startswith(URL_PREFIXES)]
        local = [model for model in self.models if model not in urls]
        _check_methods(self.methods, options)
        _check_endpoints(urls, options.endpoint)
        if not local and self.methods:
            raise InputError("--method does not apply to an endpoint, which runs as it is served")
        tasks = load_tasks(
            self.tasks, data, max_samples, instruction, part, bool(options.environment), bool(options.reward_functions)
        )
        if from_python and len(tasks) > 1:
            raise InputError(f"{self.tasks[0]} is a suite; evaluate each of {', '.join(task.name for task in tasks)}")

        from eval.runner.evaluation import Candidate, Evaluation  # It loads torch, which faulty options need not await.
        from rollout.backends.load import fit_backend

        needs_hf = bool({*self.methods} & {*DRAFT_METHODS, "latent_mas"})
        options = fit_backend(options, local, needs_hf or not local)
        check_team(self.methods, options, options.backend)
        if options.backend != "hf" and not options.workers and (from_python or len(local) > 1):
            options = options.model_copy(update={"workers": 1})  # vLLM keeps its memory until its process ends.
        settings = options.model_dump(mode="json") | vars(part) | {"data": data, "max_samples": max_samples}
        methods: list[str | None] = [*self.methods] or [None]
        candidates = [
            Candidate(model, method, options.confidence)
            for model in self.models
            for method in ([ENDPOINT] if model in urls else methods)
        ]
        with open_folder(out, settings, overwrite) as folder:
            return [*Evaluation(candidates, tasks, options, folder).results()]


def _check_methods(methods: list[str], options: EvalOptions) -> None:
    if options.text_only:
        raise InputError('use method="text" in place of text_only, so that the results are labelled as such')
    if options.samples > 1 and not options.temperature:
        raise InputError("--samples needs a --temperature above 0, or all samples of a problem would be the same")
    for method in methods:
        if method not in METHODS:
            raise InputError(f"--method: no method is called {method!r}; {suggest(method, METHODS)}")
    drafts = {NAMED_DRAFTS.get(method, options.draft) for method in methods}
    if drafts and options.draft and options.draft not in drafts:
        raise InputError(f"--draft {options.draft} would be ignored: --method {methods[0]} sets the drafts")


def _check_endpoints(urls: list[str], settings: EndpointSettings) -> None:
    """A URL is stored with its results, so it may hold no secret. A key goes to one host only."""
    if settings != EndpointSettings() and not urls:
        raise InputError("the --endpoint options need a --model that is a URL")
    if any(re.search(r"[@?\s]", url.partition("#")[0]) for url in urls):
        raise InputError("--model: a URL takes no user, password or query; name a key's variable in --endpoint.key-env")
    try:
        hosts = {(parts.scheme, parts.hostname, parts.port) for parts in map(urlsplit, urls)}
    except ValueError as error:
        raise InputError(f"--model: not a URL ({error})") from None
    if settings.key_env and len(hosts) > 1:
        raise InputError("--endpoint.key-env would send one key to several hosts; add each to --out by its own command")
    if settings.key_env and not os.environ.get(settings.key_env, "").strip():  # The value may be the key itself.
        raise InputError("--endpoint.key-env: no variable of that name is set; give the name, and not the key")


@contextmanager
def folder_or_temporary(out: str | os.PathLike[str] | None) -> Iterator[Path]:
    if out is not None:
        yield Path(out)
        return
    with tempfile.TemporaryDirectory(prefix="hybridlink-") as folder:
        yield Path(folder)


def require_scored(results: Iterable[Record], kept: bool) -> None:
    if unscored := sum(result["unscored"] for result in results):
        again = "the same command scores them" if kept else "with --out, a second try would keep the episodes"
        raise RunStopped(f"the judge or the sandbox failed on {unscored} episodes, which count as 0; {again}")
