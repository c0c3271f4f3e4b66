"""This is one rank of the learner. Every method is called on all ranks, with the same arguments."""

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
from hybridlink.errors import InputError, RunStopped
from hybridlink.model.agent_config import AgentConfig
from hybridlink.model.checkpoint import load_model, save_model
from hybridlink.model.devices import training_dtype
from hybridlink.model.head import RowLoss
from hybridlink.model.hybrid import HybridModel
from hybridlink.model.rehearsal import rehearse_checkpoint
from hybridlink.model.weights import gathered, make_trainable, weights_to_save
from hybridlink.training.batching import fill, micro_batches
from hybridlink.training.compiling import compile_model
from hybridlink.training.integrity import STATE
from hybridlink.training.rl.distillation import Teacher
from hybridlink.training.rl.learner_config import LearnerSettings
from hybridlink.training.rl.losses import Sample, Tokens, importance_weights, kl_estimate, policy_loss
from hybridlink.training.rl.optimizer import LocalOptimizer, ShardedOptimizer
from hybridlink.training.rl.readability import read_chunks, readability_loss, reading_parameters
from hybridlink.training.rl.replay import PolicyBatch, following_loss, replay, replay_states
from hybridlink.training.rounds import round_lengths
from hybridlink.training.sft.losses import JointLoss, Loss, TextLoss
from hybridlink.training.sharding import zero_stage
from hybridlink.training.throughput import FlopCounter, Throughput
from hybridlink.utils.files import writing_tensors

_GAP_EPISODES = 8  # This many are replayed to measure the log-prob gap, unless the update replays all beforehand.
_FOLLOWING = 0.05  # The lookahead link's loss has this weight, so that it takes little of the clipped gradient norm.
Metrics = dict[str, Tensor]


class Learner:
    def __init__(
        self,
        config: LearnerSettings,
        folder: Path,
        agent_config: AgentConfig,
        sharding: dict[str, Any] | None,
        resume: Path | None,
    ) -> None:
        if config.lora and config.lora.quantize:
            raise InputError("lora.quantize is for SFT: in RL the learner's log-probs would not be the sampler's")
        self.config, self.sharding, self._loss = config, sharding, policy_loss(config)
        set_seed(config.seed)
        self.dtype = training_dtype(config.cpu_bf16)
        self.model = load_model(folder, dtype=self.dtype)
        self.model.agent_config = agent_config
        self.reference = load_model(folder, dtype=self.dtype).requires_grad_(False) if config.kl else None
        self.teacher = self._load_teacher(folder)
        self._flops = FlopCounter.of(self.model.backbone)
        self._readability = config.readability if config.latent_rounds else 0.0
        trains_link = config.latent_rounds > 0 or self.model.lookahead is not None
        make_trainable(self.model, config, backbone=True, link=trains_link, sharded=sharding is not None)
        if self.model.lookahead:
            self.model.lookahead.train_parts(drafter=True, merger=not agent_config.text_only)
        elif self.model.paper_link.reader and not self._readability:
            self.model.paper_link.reader.requires_grad_(False)
        rehearse_checkpoint(self.model)
        compile_model(self.model, config.compile, zero_stage(sharding) == 3)
        state = resume and resume / STATE
        self.optimizer = (
            ShardedOptimizer(self.model, config, sharding, state)
            if sharding
            else LocalOptimizer(self.model, config, state)
        )
        self.rank, self.ranks = (dist.get_rank(), dist.get_world_size()) if sharding else (0, 1)
        # Dropout stays off, as it is in the sampler; checkpointing works only in layers that are in training mode.
        self.model.eval()
        for module in self.model.modules():
            module.training = config.gradient_checkpointing and isinstance(module, GradientCheckpointingLayer)
        torch.cuda.empty_cache()  # The whole model was on the device before it was sharded.

    def _load_teacher(self, folder: Path) -> Teacher | None:
        if self.config.distillation is None:
            return None
        if name := self.config.distillation.teacher:
            return Teacher(load_model(name, dtype=self.dtype, new_link=True), self.config)
        return Teacher(self.reference or load_model(folder, dtype=self.dtype), self.config)

    def update(self, groups: Sequence[Sequence[Sample]], step: int = 1) -> dict[str, float]:
        """Make one pass over the step's groups, with an update for each minibatch of whole groups."""
        config, lr = self.config, self.config.lr_at(step)
        groups = [group for group in groups if group]
        count = min(config.minibatches, len(groups))
        minibatches = [self._loss.weighted([*itertools.chain(*groups[index::count])]) for index in range(count)]
        # A sample that nothing gives a gradient is skipped, but its tokens count in the mean.
        chosen = [
            [sample for sample in part if sample.advantage or self.reference or self.teacher] for part in minibatches
        ]
        plans = [self._plan(samples) for samples in chosen]
        metrics = self._prepare([*itertools.chain(*plans)], _across(groups))

        throughput = Throughput(self.model.device, self.ranks)
        updates = [
            self._update_once(batches, sum(len(sample.episode.logprobs) for sample in samples), trained, lr)
            for batches, samples, trained in zip(plans, minibatches, chosen, strict=True)
            if batches
        ]
        if updates:
            episodes = [sample.episode for samples in chosen for sample in samples]
            metrics |= _means(updates)
            metrics |= throughput.measure(sum(episode.length for episode in episodes), self._count_flops(episodes))
        return metrics | {"lr": lr, "updates": len(updates)}

    def _plan(self, samples: Sequence[Sample]) -> list[PolicyBatch]:
        """Return this rank's micro-batches. Every rank gets as many."""
        if not (lengths := [sample.episode.length for sample in samples]):
            return []
        passes = micro_batches(lengths, self.ranks, self.config.micro_batch_tokens)[self.rank]
        return [PolicyBatch(batch, self.model.device) for batch in fill(samples, lengths, passes)]

    @torch.no_grad()
    def _prepare(self, batches: list[PolicyBatch], samples: Sequence[Sample]) -> dict[str, float]:
        """Compute all that needs the weights as they are before the step's first update."""
        config, metrics = self.config, {}
        if logprobs := [value for sample in samples for value in sample.episode.logprobs]:
            metrics["entropy"] = -fmean(logprobs)  # This is unbiased, as the policy drew the tokens.
        if replays := config.off_policy or self._loss.episode_ratio:
            for batch in batches:
                batch.old_logprobs = self._logprobs(batch, config.latent_rounds)
        if replays and batches and not config.latent_rounds:
            metrics["logprob_gap"] = self._gap([(batch, batch.old_logprobs) for batch in batches])
        elif probes := self._plan(samples[:_GAP_EPISODES]):
            metrics["logprob_gap"] = self._gap([(batch, self._logprobs(batch, rounds=0)) for batch in probes])
        if self._readability and batches:
            with gathered(reading_parameters(self.model)):
                for batch in batches:
                    batch.readings = read_chunks(self.model, batch.episodes)
        if self.teacher and batches:
            kl, guided, tokens = self._over_ranks(self.teacher.guide(batches)).tolist()
            metrics |= {"teacher_kl": kl / max(guided, 1), "guided_fraction": guided / tokens}
        return metrics

    def _logprobs(self, batch: PolicyBatch, rounds: int) -> Tensor:
        return self.optimizer.forward(replay, batch.episodes, self.config.temperature, rounds)

    def _gap(self, replays: Sequence[tuple[PolicyBatch, Tensor]]) -> float:
        totals = torch.zeros(2, device=self.model.device)
        for batch, logprobs in replays:
            totals[0] += batch.weight * (logprobs - batch.rollout_logprobs).abs().sum()
            totals[1] += batch.weight * len(logprobs)
        total, count = self._over_ranks(totals).tolist()
        return total / count

    def _update_once(self, batches: list[PolicyBatch], tokens: int, trained: Sequence[Sample], lr: float) -> Metrics:
        """`tokens` and `trained` are the minibatch's, on all ranks. The metrics stay on the device."""
        counts = (
            len(sample.episode.logprobs) if self.model.lookahead else sample.episode.latent_steps for sample in trained
        )
        link_targets = max(1, sum(counts))
        parts = [self._accumulate(batch, tokens, link_targets) for batch in batches]
        totals = self._over_ranks(functools.reduce(torch.add, (torch.stack([*part.values()]) for part in parts)))
        return dict(zip(parts[0], totals, strict=True)) | {"grad_norm": self.optimizer.step(lr)}

    def _accumulate(self, batch: PolicyBatch, tokens: int, link_targets: int) -> Metrics:
        """Run the forward and the backward pass, and return the micro-batch's shares of the update's metrics."""
        config, reference = self.config, None
        if self.reference:
            with torch.no_grad():
                reference = replay(self.reference, batch.episodes, config.temperature, config.latent_rounds)
        # The objective and the KL are means over what the sampler drew, so both are corrected for its distribution.
        importance = importance_weights(batch.old_logprobs, batch.rollout_logprobs, config.importance_cap)
        weights, totals = batch.token_weights * importance, torch.zeros(2, device=self.model.device)

        def loss_of(logprobs: Tensor, rows: slice) -> Tensor:
            own = Tokens(logprobs, batch.old_logprobs[rows], batch.advantages[rows], batch.episode_index[rows])
            objective, clipped = self._loss.objective(own)
            kl = torch.zeros_like(logprobs) if reference is None else kl_estimate(logprobs, reference[rows])
            totals.add_(torch.stack([kl.detach().sum(), clipped.sum()]))
            return (weights[rows] * (config.kl * kl - objective)).sum()

        loss, link_loss = self.optimizer.forward(self._forward, batch, loss_of)
        sums = {"loss": loss, "kl": totals[0], "clip_fraction": totals[1]}
        metrics = {name: batch.weight * total / tokens for name, total in sums.items()}
        if link_loss is not None:
            name, weight = (
                ("link_loss", _FOLLOWING) if self.model.lookahead else ("readability_loss", self._readability)
            )
            metrics[name] = batch.weight * link_loss / link_targets
            metrics["loss"] = metrics["loss"] + weight * metrics[name]
        self.optimizer.backward(metrics["loss"])
        return {name: value.detach() for name, value in metrics.items()}

    def _forward(self, model: HybridModel, batch: PolicyBatch, loss_of: RowLoss) -> tuple[Tensor, Tensor | None]:
        """Return the summed policy loss, and the sum of the link's own loss if it has one.

        The head takes a token's loss with its chunk of logits, and so computes them once. An episode's ratio needs
        the log-probs of all chunks first.
        """
        layout, hidden = replayed = replay_states(model, batch.episodes, self.config.latent_rounds)
        if self._loss.episode_ratio:
            loss = loss_of(model.replay(layout, self.config.temperature, hidden), slice(None))
        else:
            loss = model.replay(layout, self.config.temperature, hidden, loss_of)
        if model.lookahead:
            return loss, following_loss(model, batch.episodes, replayed)
        if batch.readings is None or layout.latents is None:
            return loss, None
        return loss, readability_loss(model, layout.latents, batch.readings)

    def _count_flops(self, episodes: Sequence[Episode]) -> float:
        lengths = [episode.length for episode in episodes] + round_lengths(episodes) * self.config.latent_rounds
        forward = self._flops.forward(lengths, sum(len(episode.logprobs) for episode in episodes))
        passes = 2 if self.config.lora else 3  # The backward pass costs two forward passes, or one for frozen weights.
        return (passes + (self.reference is not None)) * forward

    @torch.no_grad()
    def heldout_loss(self, episodes: Sequence[Episode]) -> float:
        """Return HybridSFT's text loss on gold episodes. A lookahead model reads their thoughts a token at a time."""
        agent_config = self.model.agent_config
        assert agent_config is not None
        loss: Loss = TextLoss()
        if not (agent_config.text_only or agent_config.lookahead):
            loss = JointLoss(agent_config.tokens_per_thought, rounds=1)
            density = self.config.heldout_density or min(
                agent_config.densities, default=agent_config.tokens_per_thought
            )
            episodes = condense(episodes, self.model.renderer, density)
        total = torch.zeros(1, device=self.model.device)
        for batch in self._plan([Sample(episode, 0) for episode in episodes]):
            total += batch.weight * self.optimizer.forward(loss, batch.episodes).text
        return float(self._over_ranks(total)) / float(loss.counts(episodes).text)

    def save(self, folder: Path, with_state: bool) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        weights = weights_to_save(self.model, self.dtype, keep=self.rank == 0)
        if self.rank == 0:
            save_model(self.model, weights, folder)
        if with_state:
            (folder / STATE).mkdir(exist_ok=True)
            with writing_tensors(folder):
                self.optimizer.save(folder / STATE)

    def _over_ranks(self, values: Tensor) -> Tensor:
        if self.ranks > 1:
            dist.all_reduce(values)
        return values


def _means(updates: Sequence[Metrics]) -> dict[str, float]:
    """Average the updates' metrics, in the step's only read from the device."""
    rows = torch.stack([torch.stack([value.float() for value in update.values()]) for update in updates]).tolist()
    means = {name: sum(column) / len(rows) for name, column in zip(updates[0], zip(*rows, strict=True), strict=True)}
    if not all(map(math.isfinite, means.values())):
        raise RunStopped("the loss or its gradient is not finite. The last checkpoint is intact; try a lower lr")
    return means


def _across(groups: Sequence[Sequence[Sample]]) -> list[Sample]:
    """List the first sample of every group, then the second, and so on."""
    return [sample for row in itertools.zip_longest(*groups) for sample in row if sample]
