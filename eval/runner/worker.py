"""A worker holds a model that is loaded for evaluation, in this process or in a Ray actor."""

import gc
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, closing
from pathlib import Path
from typing import Any, Protocol

import torch

from eval.runner.methods import as_chat_model, attempt, describe_method, rules_of
from eval.runner.options import EvalOptions
from eval.tasks.task import Task
from hybridlink.data.toolbox import sandbox_name
from hybridlink.episode import Episode
from hybridlink.errors import InputError
from hybridlink.model.agent_config import AgentConfig
from hybridlink.model.devices import pick_device
from hybridlink.model.reading import ThoughtReader
from rollout.engine.drafts import default_threshold
from rollout.envs.base import ToolEnvironment
from rollout.episode import with_readings
from rollout.loading import agent_tools, checked_tools, open_engine
from tools.environments.environments import Environments, open_environments


class AnyWorker(Protocol):
    """`Worker` and `Shards` share this interface."""

    def describe(self, method: str, task: Task) -> dict[str, Any]: ...

    def attempt(
        self, method: str, task: Task, seeds: Sequence[int], confidence: float | None = None, timed: bool = False
    ) -> Iterator[tuple[int, Episode]]: ...


def uses_tools(method: str, agent_config: AgentConfig | None, options: EvalOptions) -> bool:
    return options.baseline_tools or not as_chat_model(method, agent_config)


def start_worker(
    folder: Path, options: EvalOptions, with_tools: bool, environments: Environments | None
) -> AbstractContextManager[AnyWorker]:
    """Load a model in this process or on `options.workers` Ray actors. Its memory is free when the block ends."""
    if not options.workers:
        return closing(Worker(folder, options, with_tools, environments))
    try:
        from eval.runner.shards import start_shards
    except ModuleNotFoundError as error:
        raise InputError(f"--workers, and vLLM with several models or from Python, need Ray: {error}") from None
    return start_shards(folder, options, with_tools)


class Worker:
    def __init__(
        self, folder: Path, options: EvalOptions, with_tools: bool, environments: Environments | None = None
    ) -> None:
        """`environments` are those of `options`, if this process has opened them already."""
        self._options, self._environments = options, environments or open_environments(options)
        if options.timed and options.engine.draft_threshold is None:
            alone = {"draft_threshold": default_threshold(1, pick_device(options.device).type)}
            options = options.model_copy(update={"engine": options.engine.model_copy(update=alone)})
        self._engine = open_engine(folder, options)
        model = self._engine.model
        tools = agent_tools(options, model.agent_config, self._environments) if with_tools else []
        self._tools = checked_tools(model, tools, options.engine.tool_threads, self._environments)
        self._episodes: Iterator[tuple[int, Episode]] = iter(())

    def describe(self, method: str, task: Task) -> dict[str, Any]:
        """Say how the episodes of `attempt` are made."""
        model, tools = self._engine.model, self._tools_of(method)
        return describe_method(self._engine, tools, method, task, self._options) | {
            "draft": self._engine.core.draft_for(rules_of(method, self._options)),
            "tools": list(tools.tools),
            "sandbox": sandbox_name(tools.tools.values()),
            "backend": self._options.backend,
            "device": str(model.device),
            "dtype": str(model.head.weight.dtype).removeprefix("torch."),
        }

    def attempt(
        self, method: str, task: Task, seeds: Sequence[int], confidence: float | None = None, timed: bool = False
    ) -> Iterator[tuple[int, Episode]]:
        """Yield each problem's index and episode. `timed` episodes run one at a time, in order."""
        self._engine.core.reset_cache()  # Otherwise a method's seconds would gain from the prompts of the one before.
        options, tools = self._options.model_copy(update={"confidence": confidence}), self._tools_of(method)
        model = self._engine.model
        episodes = attempt(self._engine, tools, method, task, seeds, options, (), self._environments, timed)
        if not (model.lookahead and method == "hybrid"):
            return episodes
        return ((index, with_readings(episode, ThoughtReader(model), model.renderer)) for index, episode in episodes)

    def begin(self, method: str, task: Task, seeds: Sequence[int], confidence: float | None, timed: bool) -> None:
        """With `next_episode`, this is `attempt` for a caller in another process."""
        self._episodes = self.attempt(method, task, seeds, confidence, timed)

    def next_episode(self) -> tuple[int, Episode] | None:
        return next(self._episodes, None)

    def close(self) -> None:
        """Free the weights and the KV cache, since the next model sizes its cache by the memory that is free."""
        del self._engine
        gc.collect()
        torch.cuda.empty_cache()

    def _tools_of(self, method: str) -> ToolEnvironment:
        return self._tools if uses_tools(method, self._engine.model.agent_config, self._options) else ToolEnvironment()
