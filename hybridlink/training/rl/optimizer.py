"""AdamW for the learner: in one process, or sharded by DeepSpeed."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hybridlink.model.devices import pick_dtype
from hybridlink.model.hybrid import HybridModel
from hybridlink.model.weights import load_trainable, save_trainable, trainable
from hybridlink.training import sharding
from hybridlink.training.rl.config import RLConfig


def _adamw(model: HybridModel, config: RLConfig, fused: bool) -> torch.optim.AdamW:
    return torch.optim.AdamW(trainable(model).values(), config.lr, weight_decay=config.weight_decay, fused=fused)


class LocalOptimizer:
    def __init__(self, model: HybridModel, config: RLConfig) -> None:
        self._model, self._config = model, config
        self._adamw = _adamw(model, config, fused=True)

    def forward(self, *arguments: Any) -> Any:
        device = self._model.device
        with torch.autocast(device.type, torch.bfloat16, enabled=pick_dtype(device) == torch.bfloat16):
            return self._model(*arguments)

    def backward(self, loss: Tensor) -> None:
        loss.backward()

    def step(self) -> float:
        """Returns the norm of the gradient before clipping."""
        norm = torch.nn.utils.clip_grad_norm_(trainable(self._model).values(), self._config.max_grad_norm)
        self._adamw.step()
        self._adamw.zero_grad()
        return float(norm)

    def save(self, folder: Path) -> None:
        save_trainable(self._model, folder)
        torch.save(self._adamw.state_dict(), folder / "optimizer.pt")

    def load(self, folder: Path) -> None:
        load_trainable(self._model, folder)
        self._adamw.load_state_dict(torch.load(folder / "optimizer.pt", "cpu", weights_only=True))


class ShardedOptimizer:
    def __init__(self, model: HybridModel, config: RLConfig, settings: dict[str, Any]) -> None:
        settings = sharding.complete(settings, pick_dtype(model.device), config.max_grad_norm, accumulation=1)
        import deepspeed

        # The number of forward passes in an update varies, so each `step` says where one ends.
        settings["managed_gradient_accumulation"] = False
        self._engine = deepspeed.initialize(model=model, optimizer=_adamw(model, config, fused=False), config=settings)[
            0
        ]

    def forward(self, *arguments: Any) -> Any:
        return self._engine(*arguments)

    def backward(self, loss: Tensor) -> None:
        self._engine.backward(loss * self._engine.world_size, scale_wrt_gas=False)  # it averages over ranks

    def step(self) -> float:
        self._engine.step()
        return float(self._engine.get_global_grad_norm())

    def save(self, folder: Path) -> None:
        self._engine.save_checkpoint(str(folder), tag="deepspeed", save_latest=False, exclude_frozen_parameters=True)

    def load(self, folder: Path) -> None:
        if self._engine.load_checkpoint(str(folder), tag="deepspeed", load_module_strict=False)[0] is None:
            raise FileNotFoundError(f"{folder}: no DeepSpeed state to resume from")
