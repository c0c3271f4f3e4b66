"""Sampling a model's episodes on problems, and keeping the right ones."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator

from eval.distill.options import DistillOptions
from eval.distill.traces import trace_of
from eval.runner.in_memory import final_answer
from eval.tasks.grading import Grader
from eval.tasks.task import Task
from hybridlink.data.conversion import Record
from hybridlink.data.problems import Problem
from hybridlink.data.toolbox import tool_schemas
from hybridlink.episode import Episode, Observation
from hybridlink.errors import RunStopped
from rollout.agent import make_request, offered_tools
from rollout.engine.sequence import Request
from rollout.envs.loop import AgentLoop

Numbered = tuple[int, Problem]


class Distiller:
    def __init__(self, engine: AgentLoop, task: Task, options: DistillOptions) -> None:
        self._engine, self._task, self._options = engine, task, options
        self._grader = Grader(task, options.python)

    def results(self, problems: Iterator[Numbered]) -> Iterator[Record]:
        """For each problem in turn, its `traces` and the `counts` of its episodes. Many are in the batch at once."""
        samples = self._options.samples
        asked, waiting = itertools.tee(problems)
        requests = (self._request(*one, sample) for one in asked for sample in range(samples))
        finished: dict[int, dict[int, Episode]] = defaultdict(dict)
        due = 0
        for number, episode in self._engine.run(requests):
            finished[number // samples][number % samples] = episode
            while len(finished[due]) == samples:
                yield self._choose(next(waiting)[1], [one for _, one in sorted(finished.pop(due).items())])
                due += 1

    def _request(self, index: int, problem: Problem, sample: int) -> Request:
        """A plain model gets the task's instruction, and calls tools as its chat template has them."""
        engine, options = self._engine, self._options
        plain = engine.model.agent_config is None
        return make_request(
            engine.model,
            f"{problem.question}\n{self._task.instruction}".strip() if plain else problem.question,
            options.rules.model_copy(update={"text_only": True}),
            options.sampling,
            options.seed + index + (sample << 32),
            problem.system_prompt(options.system_prompt),
            tool_schemas(engine.tools.values()) if plain else offered_tools(engine),
        )

    def _choose(self, problem: Problem, episodes: list[Episode]) -> Record:
        """The shortest right episodes that differ."""
        counts: Counter[str] = Counter()
        traces: dict[str, Record] = {}
        for episode in sorted(episodes, key=lambda one: one.forward_passes):
            verdict, trace = self._trace(problem, episode)
            counts[verdict] += 1
            if trace and len(traces) < self._options.keep:
                traces.setdefault(repr(trace["row"]), trace)
        return {"traces": [*traces.values()], "counts": counts}

    def _trace(self, problem: Problem, episode: Episode) -> tuple[str, Record | None]:
        results = [*episode.of_type(Observation)]
        if any(result.status == "failed" for result in results):
            return "with a broken tool", None
        if episode.end != "eos":
            return "cut off", None
        answer = final_answer(episode, self._task.scorer)
        if (score := self._grader(problem, answer).score) is None:
            raise RunStopped(f"the sandbox failed on problem {problem.id}; the same command goes on from there")
        if score < 1:
            return "wrong", None
        written = f"```python\n{answer}\n```" if self._task.scorer == "code" else f"\\boxed{{{answer}}}"
        malformed = any(
            result.call is None or result.call.problem or result.tool not in self._engine.tools for result in results
        )
        trace = None if malformed else trace_of(problem, episode, written, self._engine.model.renderer)
        return "right" if trace else "malformed", trace
