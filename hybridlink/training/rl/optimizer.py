"""The learner's fused AdamW runs in one process, or is sharded by DeepSpeed."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hybridlink.errors import InputError
from hybridlink.model.devices import training_dtype
from hybridlink.model.hybrid import HybridModel
from hybridlink.model.weights import load_trainable, save_trainable, trainable
from hybridlink.training import sharding
from hybridlink.training.resharding import shard_state
from hybridlink.training.rl.learner_config import LearnerSettings

_OPTIMIZER, _TAG = "optimizer.pt", "deepspeed"


class LocalOptimizer:
    def __init__(self, model: HybridModel, config: LearnerSettings, state: Path | None) -> None:
        self._model, self._config = model, config
        self._bf16 = training_dtype(config.cpu_bf16) == torch.bfloat16
        self._adamw = _adamw(model, config)
        if state:
            load_trainable(model, state)
            self._adamw.load_state_dict(torch.load(state / _OPTIMIZER, "cpu", weights_only=True))

    def forward(self, *arguments: Any) -> Any:
        with torch.autocast(self._model.device.type, torch.bfloat16, enabled=self._bf16):
            return self._model(*arguments)

    def backward(self, loss: Tensor) -> None:
        loss.backward()

    def step(self, lr: float) -> Tensor:
        """Update the weights, and return the norm of the gradient before clipping."""
        norm = torch.nn.utils.clip_grad_norm_(trainable(self._model).values(), self._config.max_grad_norm)
        _set_lr(self._adamw, lr)
        self._adamw.step()
        self._adamw.zero_grad()
        return norm

    def save(self, folder: Path) -> None:
        save_trainable(self._model, folder)
        torch.save(self._adamw.state_dict(), folder / _OPTIMIZER)


class ShardedOptimizer:
    def __init__(
        self, model: HybridModel, config: LearnerSettings, settings: dict[str, Any], state: Path | None
    ) -> None:
        settings = sharding.complete(settings, training_dtype(config.cpu_bf16), config.max_grad_norm)
        import deepspeed

        # The number of forward passes in an update varies, so each `step` says where one ends.
        settings["managed_gradient_accumulation"] = False
        self._adamw = _adamw(model, config)
        if state and not sharding.saved_by_deepspeed(state):
            load_trainable(model, state)
        self._engine = deepspeed.initialize(model=model, optimizer=self._adamw, config=settings)[0]
        if state and not sharding.saved_by_deepspeed(state):
            shard_state(self._engine, state, [*trainable(model).values()])
        elif state and self._engine.load_checkpoint(str(state), tag=_TAG, load_module_strict=False)[0] is None:
            raise InputError(f"{state}: no DeepSpeed state to resume from")

    def forward(self, *arguments: Any) -> Any:
        return self._engine(*arguments)

    def backward(self, loss: Tensor) -> None:
        self._engine.backward(loss * self._engine.world_size, scale_wrt_gas=False)  # DeepSpeed averages over ranks.

    def step(self, lr: float) -> Tensor:
        _set_lr(self._adamw, lr)
        self._engine.step()
        return torch.as_tensor(self._engine.get_global_grad_norm(), device=self._engine.device)

    def save(self, folder: Path) -> None:
        self._engine.save_checkpoint(str(folder), tag=_TAG, save_latest=False, exclude_frozen_parameters=True)


def _adamw(model: HybridModel, config: LearnerSettings) -> torch.optim.AdamW:
    return torch.optim.AdamW(trainable(model).values(), config.lr, weight_decay=config.weight_decay, fused=True)


def _set_lr(optimizer: torch.optim.Optimizer, lr: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = lr
