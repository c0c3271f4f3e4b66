"""The user's reward functions can score an evaluation, in any of the conventions that RL takes."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from eval.tasks.task import Task
from hybridlink.data.problems import Problem
from hybridlink.episode import Episode
from hybridlink.errors import InputError
from hybridlink.training.rl.reward_config import RewardConfig, RewardFunction
from rewards.plugins import check_functions, takes_environments
from rewards.terms import reward, with_functions
from tools.plugins.hosted import HostedFunction


class RewardFunctions:
    def __init__(self, terms: Sequence[RewardFunction], tasks: Iterable[Task]) -> None:
        self._config = RewardConfig(functions=tuple(terms))
        self._functions = [HostedFunction(term.function, term.timeout, 1) for term in terms]
        columns = {column for task in tasks for problem in task.problems for column in problem.row}
        for function in self._functions:
            if takes_environments(function, columns):
                raise InputError(
                    f"{function.file}: the reward {function.name} asks for 'environments', which only RL passes; "
                    "give the environment a get_reward"
                )
        check_functions(self._functions, columns)

    def rewarded(self, episode: Episode, problem: Problem, scorer: str) -> Episode:
        """Return the episode with the functions' weighted sum as its reward, or with the failure of one of them."""
        if episode.failure:
            return episode
        base = replace(reward(episode, problem, scorer, self._config), total=0.0)
        try:
            earned = with_functions(base, episode, problem, scorer, self._config, self._functions)
        except ValueError as error:
            return replace(episode, reward=None, failure=f"the reward {' '.join(str(error).split())}")
        return replace(episode, reward=earned.total)
