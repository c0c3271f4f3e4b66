"""The user's reward functions can score an evaluation or an audit, in any of the conventions that RL takes."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from eval.tasks.task import Task
from hybridlink.data.problems import Problem
from hybridlink.episode import Episode
from hybridlink.training.rl.reward_config import RewardConfig, RewardFunction
from hybridlink.utils.threads import in_order
from rewards.plugins import check_functions, environment_functions
from rewards.terms import reward, with_functions
from tools.environments.classes import ClassProvider
from tools.environments.environments import Environments


class RewardFunctions:
    def __init__(
        self, terms: Sequence[RewardFunction], tasks: Iterable[Task], environments: Environments | None = None
    ) -> None:
        """Load the functions, and refuse any that asks for a value which it would not get."""
        self._config = RewardConfig(functions=tuple(terms))
        self.functions = [term.hosted() for term in terms]
        self._columns = {column for task in tasks for problem in task.problems for column in problem.row}
        providers = [*environments.providers.values()] if environments else []
        has_instances = bool(providers) and all(isinstance(provider, ClassProvider) for provider in providers)
        check_functions(self.functions, self._columns, has_instances)

    def prepared(self, task: Task) -> Task:
        """Name, in the task, the functions that its episodes must run beside the environment's instance."""
        return replace(task, environment_functions=environment_functions(self.functions, self._columns))

    def rewarded(
        self, episodes: Iterable[tuple[int, Episode]], task: Task, overlap: bool = True
    ) -> Iterator[tuple[int, Episode]]:
        """Give each episode, which comes with its problem's index, the functions' weighted sum or their failure.

        With `overlap`, several episodes are scored at once while the next ones are generated.
        """
        if not self.functions:
            return iter(episodes)

        def scored(indexed: tuple[int, Episode]) -> tuple[int, Episode]:
            index, episode = indexed
            return index, episode if episode.failure else self._with_reward(episode, task.problems[index], task.scorer)

        threads = max(term.processes for term in self._config.functions)
        return in_order(scored, episodes, threads, ahead=2 * threads if overlap else 1)

    def _with_reward(self, episode: Episode, problem: Problem, scorer: str) -> Episode:
        base = replace(reward(episode, problem, scorer, self._config), total=0.0)
        try:
            earned = with_functions(base, episode, problem, scorer, self._config, self.functions)
        except ValueError as error:
            return replace(episode, reward=None, failure=f"the reward {' '.join(str(error).split())}")
        return replace(episode, reward=earned.total)
