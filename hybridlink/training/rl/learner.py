"""One rank of the learner. Every method is called on all ranks, with the same arguments."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from transformers import GradientCheckpointingLayer, set_seed

from hybridlink.data.chunks import condense
from hybridlink.episode import Episode
from hybridlink.errors import RunStopped
from hybridlink.model.checkpoint import load_model, save_model
from hybridlink.model.devices import pick_dtype
from hybridlink.model.hybrid import AgentConfig, HybridModel
from hybridlink.model.weights import Bucket, make_trainable, weight_buckets, weights_to_save
from hybridlink.training.batching import micro_batches
from hybridlink.training.rl import grpo
from hybridlink.training.rl.config import RLConfig
from hybridlink.training.rl.grpo import Sample
from hybridlink.training.rl.optimizer import LocalOptimizer, ShardedOptimizer
from hybridlink.training.run_folder import STATE
from hybridlink.training.sft.losses import last_stage_loss
from hybridlink.utils.files import writing_tensors

_GAP_EPISODES = 8  # replayed to measure the log-prob gap, when the update needs no replay of its own beforehand


@dataclass
class MicroBatch:
    """What one rank feeds forward at once."""

    samples: list[Sample]
    weight: float  # 0 if the rank has no work, and runs only to stay in step with the others
    old: Tensor | None = None  # the learner's log-probs before this step's first update


class Learner:
    def __init__(
        self,
        config: RLConfig,
        folder: Path,
        agent_config: AgentConfig,
        sharding: dict[str, Any] | None,
        resume: Path | None,
    ) -> None:
        self.config = config
        set_seed(config.seed)
        self.model = load_model(folder)
        self.model.agent_config = agent_config
        self.reference = load_model(folder).requires_grad_(False) if config.kl else None
        self.dtype = pick_dtype(self.model.device)
        make_trainable(self.model, config, backbone=True, link=False, sharded=sharding is not None)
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
        self._buckets: Iterator[Bucket] = iter(())

    def update(self, groups: Sequence[Sequence[Sample]]) -> dict[str, float]:
        """One pass over the step's groups, with an update for each minibatch of whole groups."""
        count = min(self.config.minibatches, len(groups))
        minibatches = [[sample for group in groups[index::count] for sample in group] for index in range(count)]
        plans = [self._plan([one for one in samples if one.advantage or self.reference]) for samples in minibatches]
        everything = [one for plan in plans for one in plan] if self.config.off_policy else []
        probe = everything or self._plan(_across(groups)[:_GAP_EPISODES])
        metrics = self._measure_gap(probe) if probe else {}

        # Skipped samples have no gradient, but their tokens count.
        updates = [
            self._update_once(plan, sum(len(sample.episode.logprobs) for sample in samples))
            for plan, samples in zip(plans, minibatches, strict=True)
            if plan
        ]
        for name in updates[0] if updates else ():
            metrics[name] = sum(update[name] for update in updates) / len(updates)
        torch.cuda.empty_cache()
        return metrics | {"updates": len(updates)}

    def _plan(self, samples: Sequence[Sample]) -> list[MicroBatch]:
        if not samples:
            return []
        lengths = [sample.episode.length for sample in samples]
        shortest = samples[lengths.index(min(lengths))]
        mine = micro_batches(lengths, self.ranks, self.config.micro_batch_tokens)[self.rank]
        return [MicroBatch([samples[index] for index in share] or [shortest], float(bool(share))) for share in mine]

    @torch.no_grad()
    def _measure_gap(self, passes: list[MicroBatch]) -> dict[str, float]:
        totals = torch.zeros(2, device=self.model.device)
        for one in passes:
            logprobs = self.optimizer.forward(self._replay, one.samples)
            gap = (logprobs - self._sampler_logprobs(one.samples)).abs()
            totals += one.weight * torch.stack([gap.sum(), gap.new_tensor(len(gap))])
            one.old = logprobs
        total, count = self._over_ranks(totals)
        return {"logprob_gap": total / count}

    def _update_once(self, passes: list[MicroBatch], tokens: int) -> dict[str, float]:
        config = self.config
        totals = torch.zeros(3, device=self.model.device)
        for one in passes:
            logprobs = self.optimizer.forward(self._replay, one.samples)
            sampled = self._sampler_logprobs(one.samples)
            old = sampled if one.old is None else one.old
            advantage = sampled.new_tensor([s.advantage for s in one.samples for _ in s.episode.logprobs])
            objective = grpo.surrogate(logprobs, old, advantage, config.clip, config.dual_clip)
            objective = objective * grpo.importance_weights(old, sampled, config.importance_cap)
            kl = torch.zeros_like(logprobs)
            if self.reference:
                with torch.no_grad():
                    reference = self._replay(self.reference, one.samples)
                kl = grpo.kl_estimate(logprobs, reference)
            loss = (config.kl * kl - objective).sum() * one.weight / tokens
            self.optimizer.backward(loss)
            clipped = (((logprobs - old).exp() - 1).abs() > config.clip).sum()
            totals += torch.stack([loss, one.weight * kl.sum() / tokens, one.weight * clipped / tokens]).detach()
        metrics = dict(zip(("loss", "kl", "clip_fraction"), self._over_ranks(totals), strict=True))
        metrics["grad_norm"] = self.optimizer.step()
        if not all(map(math.isfinite, metrics.values())):
            raise RunStopped("the loss or its gradient is not finite. The last checkpoint is intact; try a lower lr")
        return metrics

    def _replay(self, model: HybridModel, samples: Sequence[Sample]) -> Tensor:
        return model.replay(model.lay_out([sample.episode for sample in samples]), self.config.temperature)

    def _sampler_logprobs(self, samples: Sequence[Sample]) -> Tensor:
        return torch.tensor(
            [value for sample in samples for value in sample.episode.logprobs], device=self.model.device
        )

    @torch.no_grad()
    def heldout_loss(self, episodes: Sequence[Episode]) -> float:
        """The text loss of HybridSFT's last stage, on gold episodes."""
        assert self.model.agent_config is not None
        loss = last_stage_loss(self.model.agent_config)
        episodes = condense(episodes, self.model.renderer, self.model.agent_config.tokens_per_thought)
        total = torch.zeros(1, device=self.model.device)
        for one in self._plan([Sample(episode, 0) for episode in episodes]):
            total += one.weight * self.optimizer.forward(loss, [sample.episode for sample in one.samples]).text
        return self._over_ranks(total)[0] / float(loss.counts(episodes).text)

    def start_sync(self) -> None:
        self._buckets = weight_buckets(self.model, self.dtype)

    def next_bucket(self) -> Bucket | None:
        """None after the last. All ranks gather the weights, and rank 0 returns them."""
        bucket = next(self._buckets, None)
        return bucket if bucket is None or self.rank == 0 else {}

    def save(self, folder: Path, with_state: bool) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        weights = weights_to_save(self.model, self.dtype, keep=self.rank == 0)
        if self.rank == 0:
            save_model(self.model, weights, folder)
        if with_state:
            (folder / STATE).mkdir(exist_ok=True)
            with writing_tensors(folder):
                self.optimizer.save(folder / STATE)

    def _over_ranks(self, values: Tensor) -> list[float]:
        if self.ranks > 1:
            dist.all_reduce(values)
        return values.tolist()


def _across(groups: Sequence[Sequence[Sample]]) -> list[Sample]:
    """The first sample of every group, then the second, and so on."""
    return [sample for row in itertools.zip_longest(*groups) for sample in row if sample]
