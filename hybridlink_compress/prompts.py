"""This module reads the user's prompts, and divides them by question into training, validation and test."""

import json
import random
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from eval.tasks.benchmarks import BENCHMARKS
from eval.tasks.task import ENVIRONMENT, Selection, Task, load_task, training_part
from hybridlink.data.holdout import heldout_rows
from hybridlink.data.problems import Problem
from hybridlink.data.sources import GENERATED, SEEDS, Source
from hybridlink.errors import InputError
from hybridlink.utils.console import log
from hybridlink_compress.options import CompressOptions

_ENVIRONMENT_SEEDS = 1000  # An environment without data makes at least this many training tasks.
_MOST_VALIDATION, _MOST_TEST = 200, 500
_ANSWER_SHAPES = {"choice": r"\W*[A-J]\W*", "math": r"(?s)[-+$(\s]*\.?\d[\d\W]*|.*\\(?:boxed|frac|sqrt).*"}


class Splits(NamedTuple):
    train: Task
    validation: Task
    test: Task


@dataclass(frozen=True)
class Prompts:
    """These fields say where the prompts are and how they are read."""

    data: str | None
    task: str | None = None
    part: Selection = Selection()  # noqa: RUF009
    instruction: str | None = None
    test: str | None = None
    test_data: str | None = None

    def split(self, options: CompressOptions, system: str | None) -> Splits:
        """Every prompt gets its instruction and its system prompt here, so that all methods see the same tokens."""
        whole = self._training_task(options)
        if self.test:
            test = self._test_task(whole.scorer, options)
            seen = {_question(problem) for problem in test.problems}
            rest = [problem for problem in whole.problems if _question(problem) not in seen]
            if repeated := len(whole.problems) - len(rest):
                log.info("%d prompts are also in the test, and are not trained on.", repeated)
            test = replace(test, problems=test.problems[: options.test_size])
        else:
            size = options.test_size or min(_MOST_TEST, max(1, len(whole.problems) // 5))
            rest, held = _hold_out(whole.problems, size, options.seed)
            test = replace(whole, name="test", problems=held)
        size = options.validation_size or min(_MOST_VALIDATION, max(1, len(whole.problems) // 10))
        rest, held = _hold_out(rest, size, options.seed)
        random.Random(options.seed).shuffle(rest)  # A limit then takes from all of a sorted file.
        tasks = replace(whole, problems=rest[: options.limit]), replace(whole, name="validation", problems=held), test

        def complete(problem: Problem) -> Problem:
            question = "\n".join(filter(None, [problem.question, self.instruction]))
            return replace(
                problem, question=question, system=(system if problem.system is None else problem.system) or ""
            )

        return Splits(*(replace(task, problems=[*map(complete, task.problems)], instruction="") for task in tasks))

    def _training_task(self, options: CompressOptions) -> Task:
        uses = bool(options.environment), bool(options.reward_functions)
        if not self.data:
            if not options.environment:
                raise InputError("give --data, a file of prompts, or an --environment that makes its own tasks")
            count = max(options.limit or 0, _ENVIRONMENT_SEEDS) + (options.validation_size or _MOST_VALIDATION)
            seeds = Source(path=SEEDS, limit=count + (options.test_size or _MOST_TEST))
            return Task(ENVIRONMENT, "qa", seeds.problems_for_environment())
        part = training_part(self.task or "qa", self.data, self.part)
        task = load_task(self.task or "qa", self.data, None, "", part, *uses, needs_answers=False)
        answers = [problem.answers[0] for problem in task.problems if problem.answers]
        for scorer, shape in {} if self.task else _ANSWER_SHAPES.items():
            if 2 * sum(bool(re.fullmatch(shape, answer)) for answer in answers) > len(answers):
                log.info("The answers are scored as `%s`; --task chooses another scorer.", scorer)
                return load_task(scorer, self.data, None, "", part, *uses, needs_answers=False)
        return task

    def _test_task(self, scorer: str, options: CompressOptions) -> Task:
        assert self.test is not None
        uses = bool(options.environment), bool(options.reward_functions)
        if self.test in (*BENCHMARKS, GENERATED):
            return load_task(self.test, self.test_data, None, "", Selection(), *uses)
        if self.test_data:
            raise InputError(f"--test-data needs the name of a benchmark in --test, and {self.test!r} is none")
        part = Selection(columns=self.part.columns)
        return replace(load_task(scorer, self.test, None, "", part, *uses, needs_answers=False), name="test")


def _hold_out(problems: Sequence[Problem], size: int, seed: int) -> tuple[list[Problem], list[Problem]]:
    """Return the remaining problems and the held-out ones. Where most have an answer, only those are held out."""
    answered = [problem for problem in problems if problem.answers]
    pool = answered if 2 * len(answered) > len(problems) else problems
    held = [pool[index] for index in sorted(heldout_rows(map(_question, pool), size, seed))]
    random.Random(seed).shuffle(held)  # The first ones are timed, so they must be typical.
    questions = {_question(problem) for problem in held}
    return [problem for problem in problems if _question(problem) not in questions], held


def _question(problem: Problem) -> str:
    """Return what makes two problems the same. An environment's task may have only its row."""
    asked = [*(message["content"] for message in problem.history), problem.question]
    return " ".join(" ".join(asked).casefold().split()) or json.dumps(problem.row, sort_keys=True, default=str)
