"""A rollout worker: an engine that streams episodes, and whose weights can be replaced between two of its steps."""

import itertools
import time
from collections import deque
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hybridlink.config.generation import Sampling
from hybridlink.data.toolbox import build_tools
from hybridlink.episode import Episode, Text, Thought
from hybridlink.model.devices import training_dtype
from hybridlink.model.hybrid import AgentConfig
from hybridlink.model.weights import LINK_PREFIX, Bucket, Shapes, checkpoint_layout, plain_parameters
from hybridlink.training.rl.config import RLConfig
from hybridlink.training.rl.prompts import RolloutRequest
from rollout.agent import make_request, offered_tools
from rollout.backends.load import load_backend
from rollout.backends.vllm_native.hosted_model import HostedModel
from rollout.distributed.transports import Endpoint
from rollout.engine import sequence as generation
from rollout.envs.hosted import problem_episode
from rollout.envs.loop import AgentLoop
from tools.environments.environments import open_environments


@dataclass(frozen=True)
class Job:
    """One episode to generate. It comes back with its `key`."""

    key: int
    request: RolloutRequest
    seed: int
    temperature: float


@dataclass
class _Versions:
    """Of the policy under which each segment of a running episode began."""

    sequence: generation.Sequence | None = None  # its current turn
    versions: list[int] = field(default_factory=list)

    def follow(self, sequence: generation.Sequence) -> None:
        self.sequence = sequence
        del self.versions[len(sequence.segments) :]  # the episode may have started again

    def note(self, version: int) -> None:
        """`version` began the segments that have none yet, the open one among them."""
        if sequence := self.sequence:
            begun = len(sequence.segments) + bool(sequence.open_ids) + (sequence.mode is generation.Mode.LATENT)
            self.versions += [version] * (begun - len(self.versions))

    def stamp(self, episode: Episode, version: int) -> Episode:
        self.versions += [version] * (len(episode.segments) - len(self.versions))
        episode.segments = [
            replace(part, policy_version=began) if isinstance(part, Text | Thought) else part
            for part, began in zip(episode.segments, self.versions, strict=False)
        ]
        return episode


class RolloutWorker(Endpoint):
    def __init__(self, config: RLConfig, folder: Path, agent_config: AgentConfig) -> None:
        rollout, context = config.rollout, config.rules.max_context
        dtype = str(training_dtype(config.cpu_bf16)).removeprefix("torch.")
        self.model, self.vllm = load_backend(
            folder, rollout.backend, rollout.vllm, rollout.engine, context, dtype=dtype, sleeps=rollout.colocate
        )
        self.model.agent_config = agent_config
        self._environments = open_environments(config)
        tools = self._environments.others(agent_config.tools) if self._environments else agent_config.tools
        self.engine = AgentLoop(self.model, build_tools(tools, config), rollout.engine, self.vllm)
        self._offered = offered_tools(self.engine)
        self.version = 0  # of the policy: the RL steps that its weights have taken
        self._system_prompt = config.system_prompt
        self._for_vllm = checkpoint_layout(self.model.config) if self.vllm else dict
        # With vllm_native the backbone lives in vLLM alone.
        self._parameters = {} if isinstance(self.model, HostedModel) else plain_parameters(self.model)
        self._shapes = {name: parameter.shape for name, parameter in self._parameters.items()}
        self._waiting: deque[Job] = deque()
        self._running: dict[int, tuple[Future[Episode], _Versions]] = {}
        self._asleep = False

    def advance(self, jobs: Iterable[Job], seconds: float) -> list[tuple[int, Episode]]:
        """Take on `jobs`, and generate for about `seconds` or until all is done. Returns the episodes that ended."""
        self._waiting += jobs
        finished, end = [], time.monotonic() + seconds
        while self._waiting or self._running:
            # Twice the batch, so that it stays full while some sequences wait for their tools.
            while self._waiting and len(self._running) < 2 * self.engine.settings.max_batch:
                self._submit(self._waiting.popleft())
            self.engine.step(patience=max(0, end - time.monotonic()))
            for key in [key for key, (episode, _) in self._running.items() if episode.done()]:
                episode, versions = self._running.pop(key)
                finished.append((key, versions.stamp(episode.result(), self.version)))
            if time.monotonic() >= end:
                break
        return finished

    def generate(self, requests: Sequence[RolloutRequest], temperature: float) -> list[list[Episode]]:
        """Whole groups at once, for a caller in the same process."""
        keys = itertools.count()
        groups = [[Job(next(keys), request, seed, temperature) for seed in request.seeds] for request in requests]
        episodes = dict(self.advance(itertools.chain(*groups), 0))
        while self._waiting or self._running:
            episodes.update(self.advance((), 1))
        return [[episodes[job.key] for job in group] for group in groups]

    def _submit(self, job: Job) -> None:
        problem, sampling = job.request.problem, Sampling(temperature=job.temperature)
        system = problem.system_prompt(self._system_prompt)

        def first_request(prompt: Any, tools: Any) -> generation.Request:
            return make_request(self.model, prompt, job.request.rules, sampling, job.seed, system, tools)

        versions = _Versions()
        episode = problem_episode(
            self.engine, self._environments, problem, first_request, self._offered, versions.follow
        )
        self._running[job.key] = self.engine.start(episode), versions

    def sleep(self) -> None:
        """Leave the GPU to the learner. The weights are dropped, not moved: the sync that follows brings them all."""
        self.engine.sleep()
        for parameter in self._parameters.values():
            parameter.data = parameter.new_empty(0)
        if self.vllm:
            self.vllm.sleep()
        torch.cuda.empty_cache()
        self._asleep = True

    def start_sync(self) -> None:
        self.engine.reset_cache()  # which also ends a forward pass that is under way
        for _, versions in self._running.values():
            versions.note(self.version)
        if self._asleep:
            for name, parameter in self._parameters.items():
                parameter.data = parameter.new_empty(self._shapes[name])
        if self.vllm:
            self.vllm.start_sync(wake=self._asleep)
        self._asleep = False

    def receive(self, transport: str, shapes: Shapes, message: Any) -> None:
        device = self.model.device
        self._load(Bucket(shapes, self.transports[transport].receive(message, device)).tensors())
        if device.type == "cuda":
            torch.cuda.synchronize()  # the sender may use that memory again

    def finish_sync(self, version: int) -> None:
        """Unfinished episodes go on, with their KV cache computed again under the new weights."""
        if self.vllm:
            self.vllm.finish_sync()
        self.engine.reset_cache()
        self.version = version

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        """A whole sync, for a caller in the same process. The names are those of `merged_weights`."""
        self.start_sync()
        self._load(dict(weights))
        self.finish_sync(self.version + 1)

    @torch.no_grad()
    def _load(self, weights: dict[str, Tensor]) -> None:
        parameters = self._parameters or plain_parameters(self.model)
        for name, value in weights.items():
            if self._parameters or name.startswith(LINK_PREFIX):
                parameters[name].copy_(value)
        if self.vllm:
            self.vllm.load(self._for_vllm({k: v for k, v in weights.items() if not k.startswith(LINK_PREFIX)}))
