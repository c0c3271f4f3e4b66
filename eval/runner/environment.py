"""An evaluation in the user's environment."""

from collections.abc import Iterable, Sequence

from eval.tasks.task import Task
from hybridlink.errors import InputError
from rollout.options import Generation
from tools.base import Tool
from tools.environments.environments import Environments


def check_environments(environments: Environments, tasks: Iterable[Task]) -> None:
    """Every problem must fit its environment, and have something to be scored by."""
    for task in tasks:
        for number, problem in enumerate(task.problems, 1):
            try:
                name, _ = environments.choose(problem.row)
            except ValueError as error:
                raise InputError(f"{task.source or task.name}, problem {number}: {error}") from None
            if not (problem.answers or environments.descriptions[name].gives_reward):
                raise InputError(
                    f"{task.source or task.name}, problem {number}: it has no answer, and its environment no get_reward"
                )


def agent_tools(options: Generation, trained_with: Sequence[str], environments: Environments | None) -> list[Tool]:
    """The agent's tools, less those that an environment supplies."""
    if environments is None:
        return options.build_tools(tuple(trained_with))
    asked = options.tools and environments.others(options.tools)
    return options.model_copy(update={"tools": asked}).build_tools(environments.others(trained_with))
