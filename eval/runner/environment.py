"""The checks and tools of an evaluation that may run in the user's environment."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from eval.tasks.task import Task
from hybridlink.data.toolbox import build_tools
from hybridlink.errors import InputError
from rollout.options import Generation
from tools.base import Tool
from tools.environments.environments import Environments

if TYPE_CHECKING:
    from hybridlink.model.agent_config import AgentConfig


def check_environments(environments: Environments, tasks: Iterable[Task], scored: bool = True) -> None:
    """Every problem must fit its environment. If it is `scored`, it needs an answer or the environment's reward."""
    for task in tasks:
        for number, problem in enumerate(task.problems, 1):
            try:
                name, _ = environments.choose(problem.row)
            except ValueError as error:
                raise InputError(f"{task.source or task.name}, problem {number}: {error}") from None
            if scored and not (problem.answers or environments.descriptions[name].gives_reward):
                raise InputError(
                    f"{task.source or task.name}, problem {number}: it has no answer, and its environment no get_reward"
                )


def agent_tools(options: Generation, agent_config: AgentConfig | None, environments: Environments | None) -> list[Tool]:
    """Build the model's tools, less those that an environment supplies."""
    trained_with, asked = agent_config.tools if agent_config else (), options.tools
    if environments:
        trained_with, asked = environments.others(trained_with), asked and environments.others(asked)
    return build_tools(trained_with if asked is None else asked, options, all_plugins=asked is None)
