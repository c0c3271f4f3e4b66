"""These functions size the micro-batches to the GPU, where the user has not."""

from typing import Any

import torch
import torch.distributed as dist

from hybridlink.model.backbone import attention_shapes
from hybridlink.model.devices import pick_device
from hybridlink.training.estimate.memory import Rank
from hybridlink.training.estimate.sft import last_stage_passes
from hybridlink.training.rl.learner_config import LearnerSettings
from hybridlink.training.sft.config import SFTConfig
from hybridlink.utils.console import log

_SIZES = (16384, 12288, 8192, 6144, 4096, 3072, 2048, 1024, 512)  # A larger pass keeps a GPU no busier.
_USABLE_SHARE = 0.75  # The rest is for the allocator's cached blocks, and for the estimate's error.


def fit_sft(config: SFTConfig, ranks: int, deepspeed: dict[str, Any] | None = None) -> SFTConfig:
    """Pack as many tokens into a pass as the free memory allows. Every rank calls this."""
    if config.micro_batch_size or config.micro_batch_tokens or not (memory := _gpu_memory()):
        return config
    rank = Rank.of(config, ranks, deepspeed)
    if not (_is_estimated_well(rank) and (tokens := fitting_tokens(rank, last_stage_passes(config), memory[0]))):
        return config
    log.info("micro_batch_tokens is %d, to fit this GPU.", tokens)
    return config.model_copy(update={"micro_batch_tokens": tokens})


def fit_rl(config: LearnerSettings, ranks: int, deepspeed: dict[str, Any] | None) -> LearnerSettings:
    """Lower the default `micro_batch_tokens` if it would not fit. Every rank calls this.

    The whole card counts, since a colocated worker sleeps during updates.
    """
    if "micro_batch_tokens" in config.model_fields_set or not (memory := _gpu_memory()):
        return config
    rank = Rank.of(config, ranks, deepspeed)
    frozen = 2 * rank.parameters * (bool(config.kl) + bool(config.distillation))
    tokens = fitting_tokens(rank, 1 + config.latent_rounds, memory[1] - frozen) or _SIZES[-1]
    if tokens == _SIZES[0]:
        return config
    log.info("micro_batch_tokens is %d, to fit this GPU.", tokens)
    return config.model_copy(update={"micro_batch_tokens": tokens})


def fitting_tokens(rank: Rank, passes: int, memory: float) -> int | None:
    """Return the largest micro-batch whose backward pass is estimated to fit in `memory` bytes, if any does."""
    return next((size for size in _SIZES if sum(rank.backward(size, passes).values()) <= _USABLE_SHARE * memory), None)


def _is_estimated_well(rank: Rank) -> bool:
    """The estimate knows dense layers with flash attention. Other models keep the default of one example a pass."""
    config = rank.backbone.config.get_text_config()
    shapes = attention_shapes(config)
    return (
        rank.backbone.is_backend_compatible()
        and len(shapes) == config.num_hidden_layers
        and max(width for _, _, width in shapes) <= 256
        and not getattr(config, "attn_logit_softcapping", None)
        and not any(parameter.ndim > 2 for parameter in rank.backbone.get_decoder().parameters())
    )


def _gpu_memory() -> list[int] | None:
    """Return the free and the total bytes of the smallest rank's GPU, so that all ranks split an update alike."""
    device = pick_device()
    if device.type != "cuda":
        return None
    memory = torch.tensor(torch.cuda.mem_get_info(device), device=device)
    if dist.is_initialized():
        dist.all_reduce(memory, dist.ReduceOp.MIN)
    return memory.tolist()
