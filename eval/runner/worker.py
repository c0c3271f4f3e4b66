"""A model loaded for evaluation, on either back end: in this process, or held by a Ray actor."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from eval.runner.environment import agent_tools
from eval.runner.methods import attempt, describe_method, uses_tools
from eval.runner.options import EvalOptions
from eval.tasks.task import Task
from hybridlink.data.toolbox import sandbox_name
from hybridlink.episode import Episode
from rollout.envs.loop import AgentLoop
from rollout.loading import load_engine
from tools.environments.environments import Environments, open_environments


class Worker:
    def __init__(
        self, folder: Path, options: EvalOptions, with_tools: bool, environments: Environments | None = None
    ) -> None:
        """`environments` are those of `options`, if this process has opened them already."""
        self._options, self._environments = options, environments or open_environments(options)
        self._loaded = load_engine(folder, options, with_tools=False)
        trained_with = agent_config.tools if (agent_config := self._loaded.model.agent_config) else ()
        self._tools = agent_tools(options, trained_with, self._environments) if with_tools else []
        self._episodes: Iterator[tuple[int, Episode]] = iter(())

    def describe(self, method: str, task: Task) -> dict[str, Any]:
        """How the episodes of `attempt` are made."""
        engine = self._engine(method)
        return describe_method(engine, method, task, self._options) | {
            "tools": list(engine.tools),
            "sandbox": sandbox_name(engine.tools.values()),
            "device": str(engine.model.device),
            "dtype": str(engine.model.head.weight.dtype).removeprefix("torch."),
        }

    def attempt(self, method: str, task: Task, seeds: Sequence[int]) -> Iterator[tuple[int, Episode]]:
        self._loaded.reset_cache()  # or a method's seconds would gain from the prompts of the one before
        return attempt(self._engine(method), method, task, seeds, self._options, (), self._environments)

    def begin(self, method: str, task: Task, seeds: Sequence[int]) -> None:
        """With `next_episode`, this is `attempt` for a caller in another process."""
        self._episodes = self.attempt(method, task, seeds)

    def next_episode(self) -> tuple[int, Episode] | None:
        return next(self._episodes, None)

    def _engine(self, method: str) -> AgentLoop:
        """One engine serves every task, so that its KV cache and its CUDA graphs are made once."""
        self._loaded.use_tools(self._tools if uses_tools(method) else [])
        return self._loaded
