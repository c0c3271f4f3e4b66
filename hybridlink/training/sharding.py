"""These functions read and complete the DeepSpeed config of either trainer."""

import importlib.util
import os
import sysconfig
from pathlib import Path
from typing import Any

import torch

from hybridlink.errors import InputError
from hybridlink.utils.files import read_json
from hybridlink.utils.installation import install_command, or_shipped

# The run's own config decides these, so that they are stated once.
_RESERVED = ("optimizer", "scheduler", "fp16", "bf16", "gradient_clipping", "gradient_accumulation_steps")


def require_deepspeed() -> None:
    if not importlib.util.find_spec("deepspeed"):
        raise InputError(f"this run needs DeepSpeed, which is not installed; run `{install_command('deepspeed')}`")


def read_deepspeed_config(path: Path | None) -> dict[str, Any]:
    """Read and check a DeepSpeed config. Without a path, return that of ZeRO-2."""
    config = read_json(or_shipped(path)) if path else {"zero_optimization": {"stage": 2}}
    if reserved := [key for key in config if key in _RESERVED or key.startswith("train_")]:
        raise InputError(f"{path}: remove {reserved[0]!r}; batches, precision and the optimizer are set by the run")
    # PyTorch's AdamW also serves offloaded states, which spares users the compiler that DeepSpeed's own needs.
    return {"zero_allow_untested_optimizer": True, "zero_force_ds_cpu_optimizer": False, **config}


def shards_weights(path: Path | None) -> bool:
    """Tell whether a run's `deepspeed` config is ZeRO-3."""
    return path is not None and read_deepspeed_config(path).get("zero_optimization", {}).get("stage") == 3


def for_ranks(zero: dict[str, Any], ranks: int) -> dict[str, Any]:
    """Turn ZeRO-2 on one rank into ZeRO-1, which stores the same state.

    One rank has no gradients to share, and ZeRO-2 would still copy and reduce all of them after every micro-batch.
    """
    offloads = zero.get("offload_optimizer", {}).get("device", "none") != "none"
    return zero | {"stage": 1} if ranks == 1 and zero.get("stage") == 2 and not offloads else zero


def complete(config: dict[str, Any], dtype: torch.dtype, max_grad_norm: float, accumulation: int) -> dict[str, Any]:
    """Return the config as DeepSpeed takes it. Call this in the training process, whose environment it prepares."""
    require_deepspeed()
    if not torch.cuda.is_available():
        os.environ.setdefault("DS_ACCELERATOR", "cpu")
    # DeepSpeed builds its extensions with the ninja that came with it, also in an environment that is not activated.
    os.environ["PATH"] = os.pathsep.join([os.environ.get("PATH", ""), sysconfig.get_path("scripts")])
    ranks = torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1
    return config | {
        "zero_optimization": for_ranks(config.get("zero_optimization", {}), ranks),
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": accumulation,
        "gradient_clipping": max_grad_norm,
        "bf16": {"enabled": dtype == torch.bfloat16},
    }


def separate_step_counts(adamw: torch.optim.Optimizer) -> None:
    """ZeRO-3 loads a universal checkpoint with one `step` tensor for all sub-groups, which each would then advance."""
    for state in adamw.state.values():
        if isinstance(state.get("step"), torch.Tensor):
            state["step"] = state["step"].clone()
