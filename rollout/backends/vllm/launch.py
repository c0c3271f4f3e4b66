"""This module turns our settings into vLLM's arguments, and fits its default share of a GPU to the free memory."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from hybridlink.config.backend import VllmSettings
from hybridlink.config.generation import EngineSettings

_BLOCK = 32  # A KV block has this many positions. A continued request computes its last, partial block again.
_SPARE = 0.1  # This share of the GPU is left for CUDA's context, our step's tables and a bucket of new weights.
_CACHE_BESIDE_HF = 0.45  # vLLM's cache takes this share of what both copies of the weights leave.


def memory_share(free: int, total: int, weights_beside_hf: int | None = None) -> float:
    """All sizes are bytes on one GPU. `weights_beside_hf` is vLLM's copy of the weights, if HF has one too."""
    if weights_beside_hf is None:
        wanted = free - _SPARE * total
    else:
        wanted = weights_beside_hf + _CACHE_BESIDE_HF * (free - weights_beside_hf)
    return max(0.01, math.floor(round(100 * min(wanted, free) / total, 6)) / 100)


@dataclass(frozen=True)
class Launch:
    folder: Path
    settings: VllmSettings
    device: torch.device
    dtype: torch.dtype
    context: int | None  # With None, vLLM takes as much of the model's context as fits.
    sleeps: bool
    engine: EngineSettings | None = None  # With None, vLLM sizes its batches itself.
    weights_beside_hf: int | None = None

    def arguments(self) -> dict[str, Any]:
        settings, engine = self.settings, self.engine
        arguments: dict[str, Any] = {
            "dtype": str(self.dtype).removeprefix("torch."),
            "max_model_len": max(self.context, _BLOCK) if self.context else -1,
            "tensor_parallel_size": settings.tensor_parallel,
            "distributed_executor_backend": "mp" if settings.tensor_parallel > 1 else None,
            "enforce_eager": settings.enforce_eager or self.device.type == "cpu",
            "block_size": _BLOCK,
        }
        if engine:
            arguments["max_num_seqs"] = engine.max_batch
            arguments["max_num_batched_tokens"] = engine.max_batch + engine.prefill_positions(self.device.type)
        if engine and engine.cache_tokens:
            arguments["num_gpu_blocks_override"] = math.ceil(engine.cache_tokens / _BLOCK) + 1  # vLLM reserves one.
            if self.context and self.context > engine.cache_tokens:
                arguments["max_model_len"] = -1  # Only a sequence that outgrows the cache fails.
        if self.device.type == "cuda":
            torch.cuda.empty_cache()
            fitted = memory_share(*torch.cuda.mem_get_info(self.device), self.weights_beside_hf)
            arguments["gpu_memory_utilization"] = settings.gpu_memory_utilization or fitted
            arguments["enable_sleep_mode"] = self.sleeps
        return arguments
