"""A rollout worker is a Ray async actor that streams episodes, and takes new weights between two forward passes."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from hybridlink.config.generation import Sampling
from hybridlink.data.toolbox import build_tools
from hybridlink.episode import Episode
from hybridlink.model.agent_config import AgentConfig
from hybridlink.model.devices import training_dtype
from hybridlink.model.reading import ThoughtReader
from hybridlink.model.weights import Bucket, Shapes
from hybridlink.training.rl.prompts import RolloutRequest
from hybridlink.training.rl.rollout_config import WorkerSettings
from rewards.plugins import run_beside_instance
from rollout.backends.load import load_backend
from rollout.distributed.transports import Endpoint
from rollout.engine.sequence import Request
from rollout.envs.base import ToolEnvironment
from rollout.envs.problems import run_problem
from rollout.episode import make_request, with_readings
from rollout.loading import make_engine
from tools.environments.environments import open_environments


@dataclass(frozen=True)
class Job:
    """A job is one episode to generate."""

    request: RolloutRequest
    seed: int
    temperature: float


class RolloutWorker(Endpoint):
    """In an actor, the engine shares Ray's event loop with these methods, so they run between forward passes."""

    def __init__(self, settings: WorkerSettings, folder: Path, agent_config: AgentConfig) -> None:
        rollout, context = settings.rollout, settings.max_context
        dtype = str(training_dtype(settings.cpu_bf16)).removeprefix("torch.")
        self.model, self.vllm = load_backend(
            folder, rollout.backend, rollout.vllm, rollout.engine, context, dtype=dtype, sleeps=rollout.colocate
        )
        self.model.agent_config = agent_config
        self.engine = make_engine(self.model, rollout.engine, self.vllm)
        self._environments = open_environments(settings)
        names = self._environments.others(agent_config.tools) if self._environments else agent_config.tools
        self.tools = ToolEnvironment(build_tools(names, settings), rollout.engine.tool_threads)
        self._system_prompt = settings.system_prompt
        self._places = asyncio.Semaphore(self.engine.max_episodes)  # Jobs get their places in order of arrival.

    async def stream(self, jobs: Sequence[Job]) -> AsyncIterator[list[tuple[int, Episode]]]:
        """Admit the jobs together and in order. Yield the episodes, with their jobs' indices, as they end."""
        ended: asyncio.Queue[asyncio.Task[Episode]] = asyncio.Queue()

        async def run(job: Job) -> Episode:
            async with self._places:
                return await self._episode(job)

        running = {asyncio.create_task(run(job)): index for index, job in enumerate(jobs)}
        for task in running:
            task.add_done_callback(ended.put_nowait)
        try:
            while running:
                tasks = [await ended.get(), *(ended.get_nowait() for _ in range(ended.qsize()))]
                finished = [(running[task], task.result()) for task in tasks]
                for task in tasks:
                    del running[task]
                yield finished
        finally:
            for task in running:
                task.cancel()
            await asyncio.gather(*running, return_exceptions=True)

    async def _episode(self, job: Job) -> Episode:
        problem, sampling = job.request.problem, Sampling(temperature=job.temperature)
        system = problem.system_prompt(self._system_prompt)

        def first_request(prompt: Any, tools: Any) -> Request:
            return make_request(self.model, prompt, job.request.rules, sampling, job.seed, system, tools)

        functions, steps = job.request.environment_functions, job.request.max_steps
        on_end = functools.partial(run_beside_instance, functions, problem, max_steps=steps)
        return await run_problem(self.engine, self.tools, self._environments, problem, first_request, on_end)

    def read_thoughts(self, episodes: Sequence[Episode]) -> list[Episode]:
        """Decode the episodes' thoughts for the run's samples. A GPU with no room for that leaves them unread."""
        reader = ThoughtReader(self.model)
        with contextlib.suppress(torch.OutOfMemoryError):
            return [with_readings(episode, reader, self.model.renderer) for episode in episodes]
        return [*episodes]

    def sleep(self) -> None:
        self.engine.sleep()

    def start_sync(self) -> None:
        self.engine.pause()

    def receive(self, transport: str, shapes: Shapes, message: Any) -> None:
        device = self.model.device
        self.engine.load_weights(Bucket(shapes, self.transports[transport].receive(message, device)).tensors())
        if device.type == "cuda":
            torch.cuda.synchronize()  # The sender may use that memory again.

    def finish_sync(self, version: int) -> None:
        self.engine.resume(version)
