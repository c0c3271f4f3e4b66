"""A run meets its problems in a seeded order, so the number of prompts drawn is all that resuming needs."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from hybridlink.config.generation import Rules
from hybridlink.data.problems import Problem
from hybridlink.data.sources import mixture
from hybridlink.training.rl.rollout_config import TaskSource


@dataclass(frozen=True)
class RolloutRequest:
    """The problem is rolled out once for each seed."""

    problem: Problem
    scorer: str
    rules: Rules
    seeds: range
    environment_functions: tuple[str, ...] = ()  # These reward functions, each FILE.py:NAME, take `environments`.
    max_steps: int = 1  # TRL's reward functions are told that the run has this many steps.


class PromptStream:
    """`problems` has a list for each of the `sources`, and `drawn` counts the prompts so far."""

    def __init__(
        self, sources: Sequence[TaskSource], problems: Sequence[list[Problem]], rules: Rules, group_size: int, seed: int
    ) -> None:
        self._sources, self._problems, self._group_size, self._seed = sources, problems, group_size, seed
        self._rules = [source.rules(rules) for source in sources]
        self._order = mixture(sources, [*map(len, problems)], f"{seed} rl")
        self.drawn = 0

    def draw(self, count: int) -> list[RolloutRequest]:
        requests = []
        for source, row in itertools.islice(self._order, count):
            first = (self._seed << 40) + self.drawn * self._group_size
            problem, seeds = self._problems[source][row], range(first, first + self._group_size)
            requests.append(RolloutRequest(problem, self._sources[source].scorer, self._rules[source], seeds))
            self.drawn += 1
        return requests
