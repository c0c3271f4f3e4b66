"""DeepSpeed configs, as both trainers use them."""

import importlib.util
import os
from pathlib import Path
from typing import Any

import torch

from hybridlink.errors import InputError
from hybridlink.files import read_json

# The run's own config decides these, so that they are stated once.
_RESERVED = ("optimizer", "scheduler", "fp16", "bf16", "gradient_clipping", "gradient_accumulation_steps")


def read_deepspeed_config(path: Path) -> dict[str, Any]:
    if not importlib.util.find_spec("deepspeed"):
        raise InputError('deepspeed: DeepSpeed is not installed; run `pip install ".[deepspeed]"` in the checkout')
    config = read_json(path)
    if reserved := [key for key in config if key in _RESERVED or key.startswith("train_")]:
        raise InputError(f"{path}: remove {reserved[0]!r}; batches, precision and the optimizer are set by the run")
    if not torch.cuda.is_available():
        os.environ.setdefault("DS_ACCELERATOR", "cpu")
    # PyTorch's AdamW also serves offloaded states, which spares users the compiler that DeepSpeed's own needs.
    return {"zero_allow_untested_optimizer": True, "zero_force_ds_cpu_optimizer": False, **config}


def complete(config: dict[str, Any], dtype: torch.dtype, max_grad_norm: float, accumulation: int) -> dict[str, Any]:
    return config | {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": accumulation,
        "gradient_clipping": max_grad_norm,
        "bf16": {"enabled": dtype == torch.bfloat16},
    }
