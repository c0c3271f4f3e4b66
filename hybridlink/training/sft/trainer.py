"""This module trains one stage of HybridSFT on TRL's `SFTTrainer`."""

import copy
import functools
import itertools
import math
import shutil
import threading
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import trl
from datasets import Dataset
from torch import Tensor
from transformers import PrinterCallback, TrainerCallback

from hybridlink.episode import Episode
from hybridlink.errors import RunStopped
from hybridlink.model.checkpoint import save_model
from hybridlink.model.devices import training_dtype
from hybridlink.model.hybrid import HybridModel
from hybridlink.model.weights import load_trainable, save_trainable, trainable, weights_to_save
from hybridlink.training import sharding
from hybridlink.training.batching import MicroBatch, fill
from hybridlink.training.integrity import STATE, seal
from hybridlink.training.resharding import shard_state
from hybridlink.training.run_folder import RunFolder
from hybridlink.training.sft.config import SFTConfig, StageName
from hybridlink.training.sft.examples import split_update
from hybridlink.training.sft.losses import LinkLoss, Loss, Terms
from hybridlink.training.throughput import FlopCounter, Throughput
from hybridlink.training.tracking import Tracker
from hybridlink.utils.console import progress
from hybridlink.utils.files import partial_name, publish, writing_tensors

# Given a checkpoint, a rank and the number of ranks, this scores that rank's share of the held-out problems.
Generate = Callable[[Path, int, int], list[float]]


@dataclass(frozen=True)
class Job:
    """The stages of a run have these in common."""

    config: SFTConfig
    run: RunFolder
    generate: Generate | None
    terminate: threading.Event
    ranks: int
    tracker: Tracker | None = None
    rank: int = 0
    deepspeed: dict[str, Any] | None = None


class _Arguments(trl.SFTConfig):
    @property
    def n_gpu(self) -> int:
        """A rank trains on one GPU. Without a launcher the Trainer would count all that are visible."""
        return min(super().n_gpu, 1)


class StageTrainer(trl.SFTTrainer):
    """A batch of its loader is the number of an update, which `training_step` runs in as many passes as it needs."""

    loss_is_scaled_for_ga = True

    def __init__(
        self,
        model: HybridModel,
        loss: Loss,
        updates: Sequence[Sequence[Episode]],
        heldout: Sequence[Episode],
        name: StageName,
        job: Job,
    ) -> None:
        self.job, self.stage, self.loss, self.heldout = job, name, loss, heldout
        self.dtype = training_dtype(job.config.cpu_bf16)
        self.updates, self.batch_size = updates, len(updates[0])
        super().__init__(
            model=model,
            args=self._arguments(model.device),
            train_dataset=Dataset.from_dict({"update": [row // job.ranks for row in range(len(updates) * job.ranks)]}),
            data_collator=lambda rows: rows[0],
            processing_class=model.renderer.tokenizer,
            callbacks=[_Steering(self)],
        )
        self.remove_callback(PrinterCallback)
        self.terms = torch.zeros(len(Terms._fields), device=model.device)  # These are this rank's, of this update.
        self.counter, self.throughput = FlopCounter.of(model.backbone), Throughput(model.device, job.ranks)
        self.stopped = False  # The run was asked to stop, and has a checkpoint to resume from.
        self.tokens, self.flops = 0, 0.0  # Both count the current update, and the FLOPs only this rank's part.

    def _arguments(self, device: torch.device) -> Any:
        config, deepspeed = self.job.config, self.job.deepspeed
        return _Arguments(
            output_dir=str(self.job.run.path / "logs" / self.stage),
            num_train_epochs=1,
            per_device_train_batch_size=1,
            train_sampling_strategy="sequential",
            learning_rate=config.schedule()[self.stage].lr,
            lr_scheduler_type="cosine",
            warmup_steps=config.warmup,
            max_grad_norm=config.max_grad_norm,
            seed=config.seed,
            bf16=self.dtype == torch.bfloat16,
            use_cpu=device.type == "cpu",
            ddp_backend="gloo" if device.type == "cpu" and self.job.ranks > 1 else None,
            ddp_find_unused_parameters=False,
            deepspeed=deepspeed and sharding.complete(deepspeed, self.dtype, config.max_grad_norm),
            gradient_checkpointing=False,  # It is set on the backbone already.
            dataset_kwargs={"skip_prepare_dataset": True},
            remove_unused_columns=False,
            dataloader_pin_memory=False,
            logging_steps=1,
            logging_nan_inf_filter=False,
            save_strategy="no",  # _Steering decides when to save.
            disable_tqdm=True,
            report_to=[],  # The job's tracker spans all stages.
        )

    def create_optimizer(self, model: Any = None) -> torch.optim.Optimizer:
        if self.optimizer is None:  # type: ignore[has-type]
            groups = [{"params": parameters, "lr": lr} for lr, parameters in self._parameters_by_lr().items()]
            decay = self.job.config.weight_decay
            self.optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95), weight_decay=decay, fused=True)
        return self.optimizer

    def _parameters_by_lr(self) -> dict[float, list[torch.nn.Parameter]]:
        stage = self.job.config.schedule()[self.stage]
        link_lr = dict(stage).get("link_lr") or stage.lr
        groups: dict[float, list[torch.nn.Parameter]] = {}
        for name, parameter in trainable(self.model).items():
            groups.setdefault(link_lr if name.startswith("link.") else stage.lr, []).append(parameter)
        return groups

    def training_step(self, model: Any, inputs: dict[str, int], num_items_in_batch: Any = None) -> Tensor:
        self.throughput.start()
        update = self.updates[inputs["update"]]
        batches, counts = self._micro_batches(update, self.batch_size), self.loss.counts(update)
        # The backward pass costs two forward passes, and one where the weights are frozen.
        passes = 1 if isinstance(self.loss, LinkLoss) else 2 if self.job.config.lora else 3
        self.tokens = sum(episode.length for episode in update)
        self.flops = passes * sum(batch.weight * self.loss.flops(self.counter, batch.items) for batch in batches)
        total = torch.zeros((), device=self.terms.device)
        for batch in batches:
            self.accelerator.sync_gradients = last = batch is batches[-1]  # DeepSpeed steps after the last pass.
            with nullcontext() if last or self.is_deepspeed_enabled else self.accelerator.no_sync(model):
                total += super().training_step(model, {"terms": functools.partial(self._terms, batch, counts)})
        return total

    def _micro_batches(self, episodes: Sequence[Episode], batch_size: int) -> list[MicroBatch[Episode]]:
        """Return this rank's micro-batches. Every rank has as many."""
        lengths = [episode.length for episode in episodes]
        passes = split_update(lengths, self.job.config, self.job.ranks, batch_size)
        return fill(episodes, lengths, passes[self.args.process_index])

    def compute_loss(self, model: Any, inputs: dict[str, Callable[[Any], Tensor]], *_: Any, **__: Any) -> Tensor:
        terms = inputs["terms"](model)
        self.terms += terms.detach()
        config, (text, link, exit_, decoder) = self.job.config, terms
        loss = text + config.link_loss_weight * (link + exit_)
        loss = loss + (config.decoder_loss_weight or config.link_loss_weight) * decoder
        return loss * self.job.ranks  # Gradients are averaged over ranks, and we want their sum.

    def _terms(self, batch: MicroBatch[Episode], counts: Terms, model: Any) -> Tensor:
        """Return the micro-batch's share of each term. `counts` are those of the whole update."""
        terms = [total / max(count, 1) for total, count in zip(model(self.loss, batch.items), counts, strict=True)]
        tensors = [term if isinstance(term, Tensor) else self.terms.new_full((), term) for term in terms]
        return torch.stack(tensors) * batch.weight

    def over_ranks(self, values: Tensor) -> list[float]:
        return self.accelerator.reduce(values, "sum").tolist()

    def asked_to_stop(self) -> bool:
        """The ranks must agree, whichever of them the signal reached first."""
        if self.over_ranks(self.terms.new_full((1,), self.job.terminate.is_set()))[0] == 0:
            return False
        self.job.terminate.set()
        return True

    def validates_at(self, step: int) -> bool:
        validation = self.job.config.validation
        return validation is not None and (step == len(self.updates) or step % validation.every == 0)

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs:
            text, link, exit_, decoder, flops = self.over_ranks(
                torch.cat([self.terms, self.terms.new_full((1,), self.flops)])
            )
            self.terms.zero_()
            logs |= {"text_loss": text, "link_loss": link + exit_} | ({"decoder_loss": decoder} if decoder else {})
            logs |= self.throughput.measure(self.tokens, flops)
            if not math.isfinite(logs["loss"] + logs.get("grad_norm", 0)):
                raise RunStopped(
                    f"{self.stage}, step {self.state.global_step}: the loss or its gradient is not finite. "
                    "The last checkpoint is intact; try a lower learning rate"
                )
        if "train_runtime" not in logs and self.is_world_process_zero():
            row = {"stage": self.stage, "step": self.state.global_step, **logs}
            self.job.run.append("metrics.jsonl", [row])
            if self.job.tracker:
                self.job.tracker.log(row)
        super().log(logs, start_time)

    def _evaluate(self, *_: Any, **__: Any) -> dict[str, float]:
        """Measure the held-out loss and, in the last stage, the accuracy that picks the best weights."""
        self.model_wrapped.eval()
        batches, counts = self._micro_batches([*self.heldout], len(self.heldout)), self.loss.counts(self.heldout)
        with torch.no_grad():
            loss = torch.stack([self._terms(batch, counts, self.model_wrapped) for batch in batches]).sum(0)
        metrics = {"eval_loss": sum(self.over_ranks(loss))}
        if self.job.generate and self.stage == list(self.job.config.schedule())[-1]:
            run = self.job.run
            candidate = self._write(run.best)
            scores = self.job.generate(candidate, self.args.process_index, self.job.ranks)
            if self.asked_to_stop():  # The signal may have ended tools too, so the resumed run validates again.
                self.stopped = self.control.should_save = self.control.should_training_stop = True
                if self.is_world_process_zero():
                    shutil.rmtree(candidate)
                return metrics
            right, count = self.over_ranks(torch.tensor([sum(scores), len(scores)], device=self.terms.device).float())
            metrics["eval_accuracy"] = right / count
            if self.is_world_process_zero():
                if run.is_best(right / count):
                    run.note_validation(candidate, self.state.global_step, right / count)
                    publish(candidate, run.best)
                shutil.rmtree(candidate, ignore_errors=True)
        self.log(metrics)
        self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        return metrics

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        path = self.job.run.checkpoint(self.state.global_step, self.stage)
        state = self._write(path) / STATE
        state.mkdir(exist_ok=True)
        with writing_tensors(path):
            self._save_optimizer_and_scheduler(str(state))
            self._save_rng_state(str(state))
            if self.is_world_process_zero():
                self.state.save_to_json(str(state / "trainer_state.json"))
                if not self.is_deepspeed_enabled:
                    save_trainable(self.model, state)
        self.accelerator.wait_for_everyone()
        if self.is_world_process_zero():
            seal(state.parent)
        self._publish(path)
        if self.is_world_process_zero():
            self.job.run.prune(self.job.config.keep_last, self.stage)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        load_trainable(self.model, Path(resume_from_checkpoint))

    def _prepare_for_training(self, max_steps: int, train_dataloader: Any, resume_from_checkpoint: str | None) -> Any:
        """Under DeepSpeed, this also resumes the state of another number of ranks, or one saved without DeepSpeed."""
        if not (resume_from_checkpoint and self.is_deepspeed_enabled):
            return super()._prepare_for_training(max_steps, train_dataloader, resume_from_checkpoint)
        if sharding.saved_by_deepspeed(state := Path(resume_from_checkpoint)):
            prepared = super()._prepare_for_training(max_steps, train_dataloader, resume_from_checkpoint)
        else:
            load_trainable(self.model, state)
            prepared = super()._prepare_for_training(max_steps, train_dataloader, None)
            shard_state(self.model_wrapped, state, [*itertools.chain(*self._parameters_by_lr().values())])
            self._load_optimizer_and_scheduler(resume_from_checkpoint)  # Under DeepSpeed it loads only the scheduler.
        # ZeRO-3's universal loader gives all groups the first one's learning rate, and one `step` tensor to share.
        adamw = self.model_wrapped.basic_optimizer
        for group, lr in zip(adamw.param_groups, self.lr_scheduler.get_last_lr(), strict=True):
            group["lr"] = lr
        for moments in filter(None, adamw.state.values()):
            moments["step"] = copy.deepcopy(moments["step"])
        return prepared

    def save_result(self, path: Path) -> None:
        self._write(path)
        self._publish(path)

    def _write(self, path: Path) -> Path:
        """Save the model under the temporary name of `path`. All ranks call this."""
        partial = partial_name(path)
        weights = weights_to_save(self.model, self.dtype, keep=self.is_world_process_zero())
        if self.is_world_process_zero():
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir(parents=True)
            save_model(self.model, weights, partial)
        self.accelerator.wait_for_everyone()
        return partial

    def _publish(self, path: Path) -> None:
        self.accelerator.wait_for_everyone()
        if self.is_world_process_zero():
            publish(partial_name(path), path)
        self.accelerator.wait_for_everyone()


class _Steering(TrainerCallback):
    """This callback shows progress, and decides after each update whether to validate, save or stop."""

    def __init__(self, trainer: StageTrainer) -> None:
        self.trainer = trainer

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.bar = progress(
            self.trainer.stage, state.max_steps, done=state.global_step, show=state.is_world_process_zero
        )

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        trainer, step = self.trainer, state.global_step
        last, validates = step == state.max_steps, trainer.validates_at(step)
        # A scheduler's grace time goes to saving; the validation waits for the resumed run.
        trainer.stopped = trainer.asked_to_stop() and (validates or not last)
        control.should_training_stop = trainer.stopped or last
        control.should_save = trainer.stopped or (not last and step % trainer.job.config.save_every == 0)
        control.should_evaluate = validates and not trainer.stopped
        self.bar.update()

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **_: Any) -> None:
        if "loss" in logs:
            self.bar.set_postfix(loss=f"{logs['loss']:.3f}", refresh=False)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.bar.close()
