"""A rollout worker: an engine whose weights the learner replaces."""

from collections.abc import Sequence
from pathlib import Path

import torch

from hybridlink.config.generation import Sampling
from hybridlink.data.toolbox import build_tools
from hybridlink.episode import Episode
from hybridlink.model.hybrid import AgentConfig
from hybridlink.model.weights import LINK_PREFIX, Bucket, plain_parameters, unpack
from hybridlink.training.rl.config import RLConfig
from hybridlink.training.rl.prompts import RolloutRequest
from rollout.agent import make_request
from rollout.backends.load import load_backend
from rollout.backends.vllm_native.hosted_model import HostedModel
from rollout.engine.engine import Engine


class RolloutWorker:
    def __init__(self, config: RLConfig, folder: Path, agent_config: AgentConfig) -> None:
        rollout = config.rollout
        self.model, self.vllm = load_backend(
            folder, rollout.backend, rollout.vllm, rollout.engine, config.rules.max_context, sleeps=rollout.colocate
        )
        self.model.agent_config = agent_config
        self.device = self.model.device
        self.engine = Engine(self.model, build_tools(agent_config.tools, config), rollout.engine, self.vllm)
        self._asleep = False

    def generate(self, assignments: Sequence[RolloutRequest], temperature: float) -> list[list[Episode]]:
        sampling = Sampling(temperature=temperature)
        requests = (
            make_request(self.model, one.problem.question, one.rules, sampling, seed)
            for one in assignments
            for seed in one.seeds
        )
        episodes = iter(self.engine.generate(requests))
        return [[next(episodes) for _ in one.seeds] for one in assignments]

    def sleep(self) -> None:
        """Leave the GPU to the learner."""
        self.engine.reset_cache()
        self.model.to("cpu")
        if self.vllm:
            self.vllm.sleep()
        torch.cuda.empty_cache()
        self._asleep = True

    def start_sync(self) -> None:
        if self._asleep:
            self.model.to(self.device)
        if self.vllm:
            self.vllm.start_sync(wake=self._asleep)
        self._asleep = False

    @torch.no_grad()
    def load(self, bucket: Bucket | None) -> bool:
        """Take the next bucket of weights. None ends the sync; returns whether more are to come."""
        if bucket is None:
            self.engine.reset_cache()
            if self.vllm:
                self.vllm.finish_sync()
            return False
        weights, parameters = unpack(bucket), plain_parameters(self.model)
        for name, value in weights.items():
            if name.startswith(LINK_PREFIX) or not isinstance(self.model, HostedModel):
                parameters[name].copy_(value)
        if self.vllm:
            self.vllm.load({name: value for name, value in weights.items() if not name.startswith(LINK_PREFIX)})
        return True
