"""The user's reward functions can score an evaluation or an audit, in any of the conventions that RL takes."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from eval.tasks.task import Task
from hybridlink.data.problems import Problem
from hybridlink.episode import Episode
from hybridlink.training.rl.reward_config import RewardConfig, RewardFunction
from rewards.plugins import check_functions, environment_functions
from rewards.terms import reward, with_functions
from tools.environments.classes import ClassProvider
from tools.environments.environments import Environments
from tools.plugins.hosted import HostedFunction


class RewardFunctions:
    def __init__(
        self, terms: Sequence[RewardFunction], tasks: Iterable[Task], environments: Environments | None = None
    ) -> None:
        """Load the functions, and refuse any that asks for a value which it would not get."""
        self._config = RewardConfig(functions=tuple(terms))
        self.functions = [HostedFunction(term.function, term.timeout, is_reward=True) for term in terms]
        self._columns = {column for task in tasks for problem in task.problems for column in problem.row}
        providers = [*environments.providers.values()] if environments else []
        has_instances = bool(providers) and all(isinstance(provider, ClassProvider) for provider in providers)
        check_functions(self.functions, self._columns, has_instances)

    def prepared(self, task: Task) -> Task:
        """Name, in the task, the functions that its episodes must run beside the environment's instance."""
        return replace(task, environment_functions=environment_functions(self.functions, self._columns))

    def rewarded(self, episode: Episode, problem: Problem, scorer: str) -> Episode:
        """Give the episode the functions' weighted sum as its reward, or their failure. With none, it is unchanged."""
        if episode.failure or not self.functions:
            return episode
        base = replace(reward(episode, problem, scorer, self._config), total=0.0)
        try:
            earned = with_functions(base, episode, problem, scorer, self._config, self.functions)
        except ValueError as error:
            return replace(episode, reward=None, failure=f"the reward {' '.join(str(error).split())}")
        return replace(episode, reward=earned.total)
