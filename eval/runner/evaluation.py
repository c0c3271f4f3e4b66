"""Models, methods and tasks, one run after another. Only what the folder lacks is generated and scored."""

import functools
import gc
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from eval.runner.environment import agent_tools, check_environments
from eval.runner.folder import Folder, Label, Run
from eval.runner.in_memory import final_answer
from eval.runner.methods import check_conversations, choose_method, uses_tools
from eval.runner.options import EvalOptions
from eval.runner.summary import summarise, tool_failed
from eval.runner.worker import Worker
from eval.tasks.grading import Grade, Grader
from eval.tasks.task import Task
from hybridlink.data.llm_judge import Judge, JudgeSettings
from hybridlink.errors import InputError, RunStopped
from hybridlink.model.checkpoint import fingerprint, locate, read_agent_config
from hybridlink.utils.console import log, progress
from hybridlink.utils.results import Record
from rollout.backends.vllm.host import require_vllm
from tools.environments.environments import open_environments

if TYPE_CHECKING:
    from eval.runner.shards import Shards


@dataclass(frozen=True)
class _Model:
    name: str
    folder: Path
    methods: list[str]


class Evaluation:
    """Whatever can be refused is refused here, before the first model runs."""

    def __init__(
        self, models: list[str], methods: Sequence[str | None], tasks: list[Task], options: EvalOptions, folder: Folder
    ) -> None:
        if options.backend != "hf":
            require_vllm(options.backend, "--backend")
            if len(models) > 1 and not options.workers:  # vLLM gives its memory back only when its process ends
                options = options.model_copy(update={"workers": 1})
        self._tasks, self._options, self._folder = tasks, options, folder
        judge = Judge(options.judge) if options.judge != JudgeSettings() else None
        self._environments, rewarded = open_environments(options), False
        if self._environments:
            check_environments(self._environments, tasks)
            rewarded = any(one.gives_reward for one in self._environments.descriptions.values())
        self._graders = {one.name: Grader(one, options.python, options.code_timeout, judge, rewarded) for one in tasks}
        if judge and not any(task.rubric for task in tasks):
            raise InputError("none of these tasks is scored by a judge; for a file of your own, use --task judged")
        if lacking := [name for name, grader in self._graders.items() if grader.is_fallback]:
            log.warning("No --judge.url, so these get a fallback metric, not their own: %s", ", ".join(lacking))
        self._models = [self._plan(name, methods) for name in models]

    def results(self) -> Iterator[tuple[Record, Run]]:
        for model in self._models:
            yield from self._evaluate(model)
            gc.collect()
            torch.cuda.empty_cache()  # the next model sizes its cache by what is free

    def _plan(self, name: str, asked: Sequence[str | None]) -> _Model:
        agent_config = read_agent_config(locate(name, weights=False))
        methods = [choose_method(method, agent_config, name) for method in asked]
        if agent_config and any(map(uses_tools, methods)):
            agent_tools(self._options, agent_config.tools, self._environments)
        model = _Model(name, locate(name), methods)
        weights = {"fingerprint": fingerprint(model.folder)}
        if self._environments:
            weights["environment"] = " ".join(self._options.environment_digests().values())
        weights_and_prompt = weights | {"system_prompt": agent_config.system_prompt if agent_config else None}
        for method, task, run in self._runs(model):
            check_conversations(method, task, self._environments is not None)
            instruction = {"instruction": task.instruction} if run.how.get("instruction") is not None else {}
            self._folder.require_same(run, (weights_and_prompt if uses_tools(method) else weights) | instruction)
            self._check_episodes(run, task)
            run.how["data"] = task.source
        return model

    def _runs(self, model: _Model) -> list[tuple[str, Task, Run]]:
        pairs = ((method, task) for method in model.methods for task in self._tasks)
        return [(method, task, self._folder.run(Label(model.name, task.name, method))) for method, task in pairs]

    def _check_episodes(self, run: Run, task: Task) -> None:
        for (index, sample), record in run.episodes.items():
            if index >= len(task.problems) or sample >= self._options.samples:
                raise self._folder.refusal(f"more problems or samples of {run.label} than are asked for")
            if any(record.get(key) != value for key, value in task.problems[index].record().items()):
                raise self._folder.refusal(f"{run.label} with other data: problem {index + 1} differs")
            if record["score"] is not None and record["scorer"] not in (self._graders[task.name].name, task.scorer):
                raise self._folder.refusal(f"{run.label} as scored by {record['scorer']}")

    def _evaluate(self, model: _Model) -> Iterator[tuple[Record, Run]]:
        with ExitStack() as stack:
            worker = functools.cache(lambda: stack.enter_context(self._start(model)))  # only if there is work for it
            for _, task, run in self._runs(model):
                self._generate(run, task, worker)
                self._grade(run, task)
                result = self._result(run, task)
                self._folder.finish(result)
                if result["environment_failures"] == len(run.episodes):
                    cause = run.episodes[0, 0]["environment_failure"]
                    raise RunStopped(f"{run.label}: the environment failed in every episode, first in {cause}")
                yield result, run

    def _start(self, model: _Model) -> AbstractContextManager["Worker | Shards"]:
        arguments = model.folder, self._options, any(map(uses_tools, model.methods))
        if not self._options.workers:
            return nullcontext(Worker(*arguments, self._environments))
        try:
            from eval.runner.shards import start_shards
        except ModuleNotFoundError as error:
            raise InputError(f"--workers, and vLLM with several models, need Ray: {error}") from None
        return start_shards(*arguments)

    def _generate(self, run: Run, task: Task, worker: Callable[[], "Worker | Shards"]) -> None:
        options, method = self._options, run.label.method
        wanted = [(index, sample) for index in range(len(task.problems)) for sample in range(options.samples)]
        done = {key for key, record in run.episodes.items() if not (options.retry_failed and tool_failed(record))}
        missing = [key for key in wanted if key not in done]
        if done:
            log.info("%s: %d of %d episodes are there already", run.label, len(done), len(wanted))
        if not missing:
            return
        self._folder.require_same(run, worker().describe(method, task))
        rest = replace(task, problems=[task.problems[index] for index, _ in missing])
        seeds = [options.seed + index + (sample << 32) for index, sample in missing]  # whatever else is asked for
        devices, last = (options.workers or 1) * options.devices_per_worker, time.perf_counter()
        episodes = worker().attempt(method, rest, seeds)
        try:
            for place, episode in progress(f"{task.name} ({method})", len(wanted), episodes, len(done)):
                now = time.perf_counter()
                run.seconds += now - last
                run.device_seconds += (now - last) * devices
                last = now
                record = run.label._asdict() | dict(zip(("index", "sample"), missing[place], strict=True))
                record |= rest.problems[place].record_with(episode)
                self._folder.add(run, record | {"prediction": final_answer(episode, task.scorer), "score": None})
        finally:
            self._folder.note_progress()

    def _grade(self, run: Run, task: Task) -> None:
        grader = self._graders[task.name]
        records = [one for one in run.episodes.values() if one["score"] is None or one["scorer"] != grader.name]

        def grade_of(one: Record) -> Grade:
            return grader(task.problems[one["index"]], one["prediction"], one["output"], one.get("environment_reward"))

        pool = ThreadPoolExecutor(grader.threads)
        try:
            grades = pool.map(grade_of, records)
            bar = progress(f"{task.name} (scoring)", len(records), grades, show=grader.is_slow and bool(records))
            for record, grade in zip(records, bar, strict=True):
                self._folder.add(run, record | grade._asdict() | {"scorer": grader.name})
        finally:
            pool.shutdown(cancel_futures=True)

    def _result(self, run: Run, task: Task) -> Record:
        price = self._options.price
        costs = {"seconds": round(run.seconds, 2), "device_seconds": round(run.device_seconds, 2)}
        cost = {"cost": None if price is None else run.device_seconds / 3600 * price}
        grader = self._graders[task.name]
        scorer = {"scorer": grader.name, "fallback": grader.is_fallback}
        return run.label._asdict() | summarise(list(run.episodes.values())) | costs | cost | scorer | run.how
