"""An evaluation runs models, methods and tasks in turn. It generates and scores only what its folder lacks."""

import functools
import os
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, closing
from dataclasses import dataclass, replace
from typing import NamedTuple

from eval.runner.endpoint_turn import reported_costs
from eval.runner.folder import Folder, Label, Run
from eval.runner.in_memory import final_answer
from eval.runner.methods import ENDPOINT, as_chat_model, check_conversations, choose_method
from eval.runner.options import EvalOptions
from eval.runner.reward_functions import RewardFunctions
from eval.runner.summary import summarise, tool_failed
from eval.runner.worker import AnyWorker, start_worker, uses_tools
from eval.tasks.grading import Grade, Grader
from eval.tasks.task import Task, check_environments
from hybridlink.data.fingerprint import fingerprint
from hybridlink.data.llm_judge import Judge, JudgeSettings
from hybridlink.episode import Episode
from hybridlink.errors import InputError, RunStopped
from hybridlink.model.checkpoint import locate, read_agent_config
from hybridlink.utils.console import log, progress
from hybridlink.utils.digests import checkpoint_digest, weights_digest
from hybridlink.utils.results import Record
from rollout.backends.vllm.host import require_vllm
from rollout.loading import agent_tools
from tools.environments.environments import open_environments

_LOCAL_COUNTS = {"completion_ids", "text_tokens", "latent_steps", "forward_passes", "kv_positions"}


class Candidate(NamedTuple):
    """A candidate is a model and one way to run it. None stands for what the checkpoint was trained for."""

    model: str
    method: str | None = None
    confidence: float | None = None


@dataclass(frozen=True)
class _Model:
    start: Callable[[], AbstractContextManager[AnyWorker]]
    runs: list[tuple[Task, Run]]


class Evaluation:
    """The constructor refuses whatever can be refused, so that no fault shows only after a model has run."""

    def __init__(
        self, candidates: Sequence[Candidate], tasks: list[Task], options: EvalOptions, folder: Folder
    ) -> None:
        names = list(dict.fromkeys(candidate.model for candidate in candidates))
        if options.backend != "hf":
            require_vllm(options.backend, "--backend")
        self._tasks, self._options, self._folder = tasks, options, folder
        judge = Judge(options.judge) if options.judge != JudgeSettings() else None
        self._environments, rewarded = open_environments(options), bool(options.reward_functions)
        self._rewards = RewardFunctions(options.reward_functions, tasks, self._environments)
        if self._environments:
            check_environments(self._environments, tasks, scored=not rewarded)
            rewarded |= any(description.gives_reward for description in self._environments.descriptions.values())
        self._graders = {
            task.name: Grader(task, options.python, options.code_timeout, judge, rewarded) for task in tasks
        }
        if judge and not any(task.rubric for task in tasks):
            raise InputError("none of these tasks is scored by a judge; for a file of your own, use --task judged")
        if lacking := [name for name, grader in self._graders.items() if grader.is_fallback]:
            log.warning("No --judge.url, so these get a fallback metric, not their own: %s", ", ".join(lacking))
        folder.require_same_inputs(fingerprint(options))
        self._models = [self._plan(name, [own for own in candidates if own.model == name]) for name in names]
        labels = [run.label for model in self._models for _, run in model.runs]
        if options.confidence is not None and all(label.confidence is None for label in labels):
            raise InputError("--confidence needs --method hybrid and a model with the lookahead link")

    def results(self) -> Generator[tuple[Record, Run], None, None]:
        for model in self._models:
            yield from self._evaluate(model)

    def _plan(self, name: str, candidates: Sequence[Candidate]) -> _Model:
        if candidates[0].method == ENDPOINT:
            return self._plan_endpoint(name)
        options, agent_config = self._options, read_agent_config(locate(name, weights=False))
        methods = [
            choose_method(candidate.method, agent_config, name, options.backend, options.draft)
            for candidate in candidates
        ]
        if needs_tools := any(uses_tools(method, agent_config, options) for method in methods):
            agent_tools(options, agent_config, self._environments)
        folder, runs = locate(name), []
        weights = {"fingerprint": weights_digest(folder), "config_digest": checkpoint_digest(folder)}
        prompt = {"system_prompt": agent_config.system_prompt if agent_config else None}
        for method, candidate in zip(methods, candidates, strict=True):
            confidence = None
            if method == "hybrid" and agent_config and agent_config.lookahead:
                confidence = agent_config.confidence if candidate.confidence is None else candidate.confidence
            for task in self._tasks:
                run = self._folder.run(Label(name, task.name, method, confidence))
                check_conversations(method, task, self._environments is not None)
                instruction = {"instruction": task.instruction} if run.how.get("instruction") is not None else {}
                own_prompt = {} if as_chat_model(method, agent_config) else prompt
                self._folder.require_same(run, weights | own_prompt | instruction)
                self._check_episodes(run, task)
                run.how |= {
                    "data": task.source,
                    "checkpoint": os.path.relpath(folder.resolve(), self._folder.path.resolve()),
                }
                runs.append((task, run))
        return _Model(functools.partial(start_worker, folder, options, needs_tools, self._environments), runs)

    def _plan_endpoint(self, url: str) -> _Model:
        from eval.runner.endpoint import Endpoint

        agent_tools(self._options, None, self._environments)
        for function in self._rewards.functions:
            if counts := sorted(_LOCAL_COUNTS & function.schema["properties"].keys()):
                raise InputError(f"the reward {function.name} asks for {counts[0]!r}, which an endpoint does not give")
        runs = [(task, self._folder.run(Label(url, task.name, ENDPOINT))) for task in self._tasks]
        for task, run in runs:
            self._folder.require_same(run, {"instruction": task.instruction, "body": self._options.endpoint.body})
            self._check_episodes(run, task)
            run.how["data"] = task.source
        return _Model(lambda: closing(Endpoint(url, self._options, self._environments)), runs)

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

            @functools.cache
            def worker() -> AnyWorker:
                """A model is loaded only once there is work for it."""
                return stack.enter_context(model.start())

            for task, run in model.runs:
                self._generate(run, task, worker)
                self._grade(run, task)
                result = self._result(run, task)
                self._folder.finish(result)
                if result["environment_failures"] == len(run.episodes):
                    cause = run.episodes[0, 0]["environment_failure"]
                    raise RunStopped(f"{run.label}: the environment failed in every episode, first in {cause}")
                yield result, run

    def _generate(self, run: Run, task: Task, worker: Callable[[], AnyWorker]) -> None:
        options = self._options
        wanted = [(index, sample) for index in range(len(task.problems)) for sample in range(options.samples)]
        done = {key for key, record in run.episodes.items() if not (options.retry_failed and tool_failed(record))}
        missing = [key for key in wanted if key not in done]
        if done:
            log.info("%s: %d of %d episodes are there already", run.label, len(done), len(wanted))
        if not missing:
            return
        self._folder.require_same(run, worker().describe(run.label.method, task))
        devices = 0 if run.label.method == ENDPOINT else (options.workers or 1) * options.vllm.tensor_parallel
        try:
            with progress(f"{task.name} ({run.label.variant})", len(wanted), done=len(done)) as bar:
                for timed in (True, False):
                    keys = [key for key in missing if (key[0] < options.timed) == timed]
                    for record, seconds in self._records(run.label, task, keys, worker(), timed) if keys else ():
                        run.seconds += seconds
                        run.device_seconds += seconds * devices
                        self._folder.add(run, record | ({"seconds": seconds} if timed else {}))
                        bar.update()
        finally:
            self._folder.note_progress()

    def _records(
        self, label: Label, task: Task, keys: list[tuple[int, int]], worker: AnyWorker, timed: bool
    ) -> Iterator[tuple[Record, float]]:
        """Yield the record of each (problem, sample) in `keys`, with the seconds spent waiting for its episode.

        Timed episodes follow one on the last problem, which is discarded, so that none of them pays for compilation.
        """
        keys = [*[(len(task.problems) - 1, 0)] * timed, *keys]
        rest = replace(self._rewards.prepared(task), problems=[task.problems[index] for index, _ in keys])
        seeds = [self._options.seed + index + (sample << 32) for index, sample in keys]
        seconds: dict[int, float] = {}

        def generated() -> Iterator[tuple[int, Episode]]:
            start = time.perf_counter()
            for place, episode in worker.attempt(label.method, rest, seeds, label.confidence, timed):
                seconds[place] = time.perf_counter() - start
                if place or not timed:
                    yield place, episode
                start = time.perf_counter()

        for place, episode in self._rewards.rewarded(generated(), rest, overlap=not timed):
            record = label._asdict() | dict(zip(("index", "sample"), keys[place], strict=True))
            record |= rest.problems[place].record_with(episode)
            record |= {"thoughts": episode.thoughts} if episode.merged_tokens else {}
            record |= reported_costs(episode) if label.method == ENDPOINT else {}
            yield record | {"prediction": final_answer(episode, task.scorer), "score": None}, seconds[place]

    def _grade(self, run: Run, task: Task) -> None:
        grader = self._graders[task.name]
        records = [
            record for record in run.episodes.values() if record["score"] is None or record["scorer"] != grader.name
        ]

        def grade_of(record: Record) -> Grade:
            problem = task.problems[record["index"]]
            return grader(problem, record["prediction"], record["output"], record.get("environment_reward"))

        pool = ThreadPoolExecutor(grader.threads)
        try:
            grades = pool.map(grade_of, records)
            bar = progress(f"{task.name} (scoring)", len(records), grades, show=grader.is_slow and bool(records))
            for record, grade in zip(records, bar, strict=True):
                self._folder.add(run, record | grade._asdict() | {"scorer": grader.name})
        finally:
            pool.shutdown(cancel_futures=True)

    def _result(self, run: Run, task: Task) -> Record:
        price, records = self._options.price, list(run.episodes.values())
        timed = [record["seconds"] for record in records if "seconds" in record]
        costs = {
            "seconds": round(sum(timed) or run.seconds, 3),
            "timed": len(timed),
            "device_seconds": round(run.device_seconds, 3),
            "cost": None if price is None or run.label.method == ENDPOINT else run.device_seconds / 3600 * price,
        }
        grader = self._graders[task.name]
        scorer = {"scorer": grader.name, "fallback": grader.is_fallback}
        return run.label._asdict() | summarise(records) | costs | scorer | run.how
