"""These functions choose, read and complete the DeepSpeed config of either trainer."""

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


def choose_deepspeed(path: Path | None, ranks: int, saved: Path | None = None) -> dict[str, Any] | None:
    """Return the config at `path`, or None for one rank without offloading, to which DeepSpeed would only add work.

    Such a rank still takes DeepSpeed to go on from a state that DeepSpeed wrote in the folder `saved`.
    """
    config = read_deepspeed_config(path)
    needed = ranks > 1 or offloads(config, "optimizer") or offloads(config, "param") or saved_by_deepspeed(saved)
    return config if needed else None


def zero_stage(config: dict[str, Any] | None) -> int:
    return (config or {}).get("zero_optimization", {}).get("stage", 0)


def offloads(config: dict[str, Any] | None, what: str) -> bool:
    return (config or {}).get("zero_optimization", {}).get(f"offload_{what}", {}).get("device", "none") != "none"


def saved_by_deepspeed(folder: Path | None) -> bool:
    return folder is not None and any(folder.rglob("*_model_states.pt"))


def complete(config: dict[str, Any], dtype: torch.dtype, max_grad_norm: float) -> dict[str, Any]:
    """Return the config as DeepSpeed takes it. Call this in the training process, whose environment it prepares."""
    require_deepspeed()
    if not torch.cuda.is_available():
        os.environ.setdefault("DS_ACCELERATOR", "cpu")
    # DeepSpeed builds its extensions with the ninja that came with it, also in an environment that is not activated.
    os.environ["PATH"] = os.pathsep.join([os.environ.get("PATH", ""), sysconfig.get_path("scripts")])
    return config | {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 1,
        "gradient_clipping": max_grad_norm,
        "bf16": {"enabled": dtype == torch.bfloat16},
    }
