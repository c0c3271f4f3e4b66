"""One rank of the learner. Every method is called on all ranks, with the same arguments."""

import functools
import itertools
import math
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from transformers import GradientCheckpointingLayer, set_seed

from hybridlink.data.chunks import condense
from hybridlink.episode import Episode
from hybridlink.errors import RunStopped
from hybridlink.model.checkpoint import load_model, save_model
from hybridlink.model.devices import training_dtype
from hybridlink.model.hybrid import AgentConfig, HybridModel
from hybridlink.model.weights import make_trainable, weights_to_save
from hybridlink.training.compiling import compile_model
from hybridlink.training.rl import grpo
from hybridlink.training.rl.config import RLConfig
from hybridlink.training.rl.distillation import Teacher
from hybridlink.training.rl.grpo import Sample
from hybridlink.training.rl.latent_rounds import replay, thinking_parts
from hybridlink.training.rl.losses import Tokens, policy_loss
from hybridlink.training.rl.micro_batch import MicroBatch, plan
from hybridlink.training.rl.optimizer import LocalOptimizer, ShardedOptimizer
from hybridlink.training.rl.readability import read_chunks, readability_loss, reading_parameters
from hybridlink.training.run_folder import STATE
from hybridlink.training.sft.losses import last_stage_loss
from hybridlink.training.sharding import shards_weights
from hybridlink.training.throughput import FlopCounter, Throughput
from hybridlink.utils.files import writing_tensors

_GAP_EPISODES = 8  # replayed to measure the log-prob gap, unless the update replays the recorded vectors beforehand


class Learner:
    def __init__(
        self,
        config: RLConfig,
        folder: Path,
        agent_config: AgentConfig,
        sharding: dict[str, Any] | None,
        resume: Path | None,
    ) -> None:
        self.config, self._loss = config, policy_loss(config)
        set_seed(config.seed)
        self.dtype = training_dtype(config.cpu_bf16)
        self.model = load_model(folder, dtype=self.dtype)
        self.model.agent_config = agent_config
        self.reference = load_model(folder, dtype=self.dtype).requires_grad_(False) if config.kl else None
        self.teacher = self._load_teacher(folder)
        self._flops = FlopCounter.of(self.model)
        self._readability = config.readability if config.latent_rounds else 0.0
        make_trainable(self.model, config, backbone=True, link=config.latent_rounds > 0, sharded=sharding is not None)
        if self.model.link and self.model.link.reader and not self._readability:
            self.model.link.reader.requires_grad_(False)
        if config.compile:
            compile_model(self.model, shards_weights(config.deepspeed))
        self.optimizer = (
            ShardedOptimizer(self.model, config, sharding) if sharding else LocalOptimizer(self.model, config)
        )
        self.rank, self.ranks = (dist.get_rank(), dist.get_world_size()) if sharding else (0, 1)
        if resume:
            self.optimizer.load(resume / STATE)
        # Dropout stays off, as it is in the sampler; checkpointing works only in layers that are in training mode.
        self.model.eval()
        for module in self.model.modules():
            module.training = config.gradient_checkpointing and isinstance(module, GradientCheckpointingLayer)
        self.release_memory()  # the whole model was on the device before it was sharded

    def _load_teacher(self, folder: Path) -> Teacher | None:
        if self.config.distillation is None:
            return None
        if name := self.config.distillation.teacher:
            return Teacher(load_model(name, dtype=self.dtype, new_link=True), self.config)
        return Teacher(self.reference or load_model(folder, dtype=self.dtype), self.config)

    def update(self, groups: Sequence[Sequence[Sample]], step: int = 1) -> dict[str, float]:
        """One pass over the step's groups, with an update for each minibatch of whole groups."""
        config, lr = self.config, self.config.lr_at(step)
        groups = [group for group in groups if group]
        count = min(config.minibatches, len(groups))
        minibatches = [self._loss.weighted([*itertools.chain(*groups[index::count])]) for index in range(count)]
        # A sample that nothing gives a gradient is skipped, but its tokens count in the mean.
        chosen = [[one for one in part if one.advantage or self.reference or self.teacher] for part in minibatches]
        plans = [self._plan(samples) for samples in chosen]
        metrics = self._prepare([*itertools.chain(*plans)], _across(groups))

        throughput = Throughput(self.model.device, self.ranks)
        updates = [
            self._update_once(batches, [sample.episode for sample in samples], lr)
            for batches, samples in zip(plans, minibatches, strict=True)
            if batches
        ]
        if updates:
            episodes = [sample.episode for samples in chosen for sample in samples]
            metrics |= _means(updates)
            metrics |= throughput.measure(sum(episode.length for episode in episodes), self._count_flops(episodes))
        self.release_memory()
        return metrics | {"lr": lr, "updates": len(updates)}

    def _plan(self, samples: Sequence[Sample]) -> list[MicroBatch]:
        return plan(samples, self.rank, self.ranks, self.config.micro_batch_tokens, self.model.device)

    @torch.no_grad()
    def _prepare(self, batches: list[MicroBatch], samples: Sequence[Sample]) -> dict[str, float]:
        """All that needs the weights as they are before the step's first update."""
        config, metrics = self.config, {}
        if logprobs := [value for sample in samples for value in sample.episode.logprobs]:
            metrics["entropy"] = -fmean(logprobs)  # unbiased, as the tokens were drawn from the policy
        if replays := config.off_policy or self._loss.narrow_clip:
            for batch in batches:
                batch.old = self._logprobs(batch, config.latent_rounds)
        if replays and batches and not config.latent_rounds:
            metrics["logprob_gap"] = self._gap([(batch, batch.old) for batch in batches])
        elif probes := self._plan(samples[:_GAP_EPISODES]):
            metrics["logprob_gap"] = self._gap([(batch, self._logprobs(batch, rounds=0)) for batch in probes])
        if self._readability and batches:
            with self.optimizer.gathered(reading_parameters(self.model)):
                for batch in batches:
                    batch.chunks = read_chunks(self.model, batch.episodes)
        if self.teacher and batches:
            kl, guided, tokens = self._over_ranks(self.teacher.guide(batches)).tolist()
            metrics |= {"teacher_kl": kl / max(guided, 1), "guided_fraction": guided / tokens}
        return metrics

    def _logprobs(self, batch: MicroBatch, rounds: int) -> Tensor:
        return self.optimizer.forward(replay, batch.episodes, self.config.temperature, rounds)[0]

    def _gap(self, replays: Sequence[tuple[MicroBatch, Tensor]]) -> float:
        totals = torch.zeros(2, device=self.model.device)
        for batch, logprobs in replays:
            totals[0] += batch.real * (logprobs - batch.sampled).abs().sum()
            totals[1] += batch.real * len(logprobs)
        total, count = self._over_ranks(totals).tolist()
        return total / count

    def _update_once(self, batches: list[MicroBatch], episodes: Sequence[Episode], lr: float) -> dict[str, Tensor]:
        """`episodes` are the minibatch's, on all ranks. The metrics stay on the device, so the host never waits."""
        tokens = sum(len(episode.logprobs) for episode in episodes)
        latent_steps = max(1, sum(episode.latent_steps for episode in episodes))
        parts = [self._accumulate(batch, tokens, latent_steps) for batch in batches]
        totals = self._over_ranks(functools.reduce(torch.add, (torch.stack([*part.values()]) for part in parts)))
        return dict(zip(parts[0], totals, strict=True)) | {"grad_norm": self.optimizer.step(lr)}

    def _accumulate(self, batch: MicroBatch, tokens: int, latent_steps: int) -> dict[str, Tensor]:
        """Forward and backward. Returns the micro-batch's shares of the update's metrics."""
        config = self.config
        logprobs, unreadable = self.optimizer.forward(self._forward, batch)
        objective, clipped = self._loss.objective(Tokens(logprobs, batch.old, batch.advantage, batch.episode))
        objective = objective * grpo.importance_weights(batch.old, batch.sampled, config.importance_cap)
        kl = torch.zeros_like(logprobs)
        if self.reference:
            with torch.no_grad():
                reference, _ = replay(self.reference, batch.episodes, config.temperature, config.latent_rounds)
            kl = grpo.kl_estimate(logprobs, reference)
        metrics = {
            "loss": (batch.weight * (config.kl * kl - objective)).sum() * batch.real / tokens,
            "kl": batch.real * kl.sum() / tokens,
            "clip_fraction": batch.real * clipped.sum() / tokens,
        }
        if unreadable is not None:
            metrics["readability_loss"] = batch.real * unreadable / latent_steps
            metrics["loss"] = metrics["loss"] + self._readability * metrics["readability_loss"]
        self.optimizer.backward(metrics["loss"])
        return {name: value.detach() for name, value in metrics.items()}

    def _forward(self, model: HybridModel, batch: MicroBatch) -> tuple[Tensor, Tensor | None]:
        logprobs, latents = replay(model, batch.episodes, self.config.temperature, self.config.latent_rounds)
        return logprobs, None if batch.chunks is None else readability_loss(model, latents, batch.chunks)

    def _count_flops(self, episodes: Sequence[Episode]) -> float:
        last = self._flops.forward([one.length for one in episodes], sum(len(one.logprobs) for one in episodes))
        each_round = self._flops.forward([part.length for part in thinking_parts(episodes)])
        passes = 2 if self.config.lora else 3  # the backward pass costs two forward passes, or one for frozen weights
        return (passes + (self.reference is not None)) * (last + self.config.latent_rounds * each_round)

    @torch.no_grad()
    def heldout_loss(self, episodes: Sequence[Episode]) -> float:
        """The text loss of HybridSFT's last stage, on gold episodes."""
        assert self.model.agent_config is not None
        loss = last_stage_loss(self.model.agent_config)
        asked = self.config.validation and self.config.validation.rules.density
        density = asked or min(self.model.agent_config.densities, default=self.model.agent_config.tokens_per_thought)
        episodes = condense(episodes, self.model.renderer, density)
        total = torch.zeros(1, device=self.model.device)
        for batch in self._plan([Sample(episode, 0) for episode in episodes]):
            total += batch.real * self.optimizer.forward(loss, batch.episodes).text
        self.release_memory()
        return float(self._over_ranks(total)) / float(loss.counts(episodes).text)

    def release_memory(self) -> None:
        """Hand torch's cached blocks back to the GPU, which a rollout worker may share."""
        torch.cuda.empty_cache()

    def save(self, folder: Path, with_state: bool) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        weights = weights_to_save(self.model, self.dtype, keep=self.rank == 0)
        if self.rank == 0:
            save_model(self.model, weights, folder)
        if with_state:
            (folder / STATE).mkdir(exist_ok=True)
            with writing_tensors(folder):
                self.optimizer.save(folder / STATE)
        self.release_memory()

    def _over_ranks(self, values: Tensor) -> Tensor:
        if self.ranks > 1:
            dist.all_reduce(values)
        return values


def _means(updates: Sequence[dict[str, Tensor]]) -> dict[str, float]:
    """The step's one read of its updates' metrics."""
    rows = torch.stack([torch.stack([value.float() for value in update.values()]) for update in updates]).tolist()
    means = {name: sum(column) / len(rows) for name, column in zip(updates[0], zip(*rows, strict=True), strict=True)}
    if not all(map(math.isfinite, means.values())):
        raise RunStopped("the loss or its gradient is not finite. The last checkpoint is intact; try a lower lr")
    return means


def _across(groups: Sequence[Sequence[Sample]]) -> list[Sample]:
    """The first sample of every group, then the second, and so on."""
    return [sample for row in itertools.zip_longest(*groups) for sample in row if sample]
