"""A task's own way to score a prediction."""

from typing import NamedTuple

from eval.tasks import Task
from hybridlink.data.problems import Problem
from rewards.scorers import score
from tools.settings import PythonSettings


class Grade(NamedTuple):
    score: float


class Grader:
    def __init__(self, task: Task, python: PythonSettings) -> None:
        self.name, self.threads = task.scorer, 1

    def __call__(self, problem: Problem, prediction: str | None) -> Grade:
        return Grade(score(prediction, problem.answers, self.name))
