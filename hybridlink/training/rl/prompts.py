"""A run meets its problems in a seeded order, so the number of prompts drawn is all that resuming needs."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from hybridlink.config.generation import Rules
from hybridlink.data.problems import Problem
from hybridlink.data.sources import mixture
from hybridlink.training.rl.config import RLConfig


@dataclass(frozen=True)
class RolloutRequest:
    """The problem is rolled out once for each seed."""

    problem: Problem
    scorer: str
    rules: Rules
    seeds: range
    environment_functions: tuple[str, ...] = ()  # These reward functions, each FILE.py:NAME, take `environments`.


class PromptStream:
    def __init__(self, config: RLConfig, problems: Sequence[Sequence[Problem]], drawn: int = 0) -> None:
        self._config, self._problems = config, problems
        self._order = itertools.islice(mixture(config.data, [*map(len, problems)], f"{config.seed} rl"), drawn, None)
        self.drawn = drawn

    def draw(self, count: int) -> list[RolloutRequest]:
        config = self._config
        requests = []
        for index, row in itertools.islice(self._order, count):
            source = config.data[index]
            first = (config.seed << 40) + self.drawn * config.group_size
            seeds = range(first, first + config.group_size)
            requests.append(
                RolloutRequest(self._problems[index][row], source.scorer, source.rules(config.rules), seeds)
            )
            self.drawn += 1
        return requests
