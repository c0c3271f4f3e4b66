"""A grader scores an episode in its task's own way: by rule, by tests in the sandbox, or by an LLM judge."""

import os
from typing import NamedTuple

from eval.tasks.adapters import CodeProblem
from eval.tasks.task import Task
from hybridlink.data.llm_judge import Judge, JudgeFailed
from hybridlink.data.problems import Problem
from hybridlink.utils.console import log
from rewards.scorers.extraction import reply_of
from rewards.scorers.judged import judged_scores
from rewards.scorers.programs import ProgramRunner
from rewards.scorers.registry import exact_match, score
from tools.base import ToolUnavailable
from tools.settings import PythonSettings

CODE_SECONDS = 120.0  # The slowest reference solution of MBPP+ takes 40 seconds.
_JUDGE_THREADS = 8
_PATIENCE = 16  # A judge is left alone after this many failures in a row.


class Grade(NamedTuple):
    score: float | None  # None means that the judge or the sandbox failed, which says nothing of the answer.
    metrics: dict[str, float]


class Grader:
    """A grader may be called from as many threads as its `threads` says."""

    def __init__(
        self,
        task: Task,
        python: PythonSettings,
        seconds: float = CODE_SECONDS,
        judge: Judge | None = None,
        rewarded: bool = False,
    ) -> None:
        """If `rewarded`, episodes come with their environment's reward, which is then their score."""
        self._task, self._judge = task, judge if task.rubric else None
        self._failures = 0
        self.name = f"judge:{self._judge.model}" if self._judge else task.scorer
        self.name = "reward" if rewarded else self.name
        self.is_fallback = bool(task.rubric and not judge and not rewarded)
        self.is_slow = bool(self._judge) or task.scorer == "code"
        self.threads = _JUDGE_THREADS if self._judge else 1
        if task.scorer == "code":
            self.threads = max(1, min(8, (os.cpu_count() or 1) // 2))
            try:
                self._programs = ProgramRunner(python, task.requires, seconds)
            except ToolUnavailable as error:
                raise ToolUnavailable(f"--task {task.name}: {error}") from None

    def __call__(
        self, problem: Problem, prediction: str | None, output: str = "", reward: float | None = None
    ) -> Grade:
        if reward is not None or not problem.answers:
            return Grade(reward or 0.0, {})
        if isinstance(problem, CodeProblem):
            passed = prediction is not None and self._programs.passes(prediction, problem.tests)
            return Grade(None if passed is None else float(passed), {})
        if self._judge:
            return self._judged(problem, None if prediction is None else reply_of(output))
        kind = self._task.scorer
        metrics = {"exact_match": exact_match(prediction, problem.answers)} if kind == "qa" else {}
        return Grade(score(prediction, problem.answers, kind), metrics)

    def _judged(self, problem: Problem, reply: str | None) -> Grade:
        assert self._judge and self._task.rubric
        right = f1 = 0.0
        if reply is not None:
            if self._failures >= _PATIENCE:
                return Grade(None, {})
            try:
                right, f1 = judged_scores(self._judge, self._task.rubric, problem.question, problem.answers, reply)
            except JudgeFailed as error:
                self._failures += 1
                log.warning("%s, problem %s: %s", self._task.name, problem.id, error)
                return Grade(None, {})
            self._failures = 0
        return Grade(right, {"f1": f1} if self._task.rubric == "set" else {})
