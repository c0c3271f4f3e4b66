"""A run resumes on another number of ranks, from a ZeRO state or from that of training without DeepSpeed."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from hybridlink.errors import InputError, RunStopped
from hybridlink.model.weights import trainable
from hybridlink.training.integrity import STATE
from hybridlink.training.sharding import saved_by_deepspeed, zero_stage
from hybridlink.utils.console import log

# A DeepSpeed state opens only under the layout that saved it. Offloading makes no difference.
_UNSHARDED = "no DeepSpeed"
_LAYOUTS = {0: "DeepSpeed without ZeRO", 1: "ZeRO-1 or ZeRO-2", 2: "ZeRO-1 or ZeRO-2", 3: "ZeRO-3"}


@contextmanager
def resumable(
    checkpoint: Path | None, deepspeed: dict[str, Any] | None, ranks: int
) -> Iterator[tuple[Path | None, dict[str, Any] | None]]:
    """Yield the folder and the DeepSpeed config with which `ranks` ranks load `checkpoint`.

    The first process to enter converts the shards of another number of ranks to DeepSpeed's universal checkpoint.
    """
    if not (checkpoint and needs_resharding(checkpoint, deepspeed, ranks) and deepspeed):
        yield checkpoint, deepspeed
        return
    universal = checkpoint.with_name(".universal")  # If this run is killed, the next one removes hidden folders.
    try:
        if not universal.exists():
            _convert(checkpoint, universal)
        yield universal, deepspeed | {"checkpoint": deepspeed.get("checkpoint", {}) | {"load_universal": True}}
    finally:
        shutil.rmtree(universal, ignore_errors=True)


def needs_resharding(checkpoint: Path, deepspeed: dict[str, Any] | None, ranks: int) -> bool:
    """Tell whether the state is in the shards of another number of ranks. Raise if it cannot be loaded in any way."""
    shards = len([*checkpoint.rglob("*optim_states.pt")])
    stage = 3 if any(checkpoint.rglob("zero_pp_rank_*_model_states.pt")) else 2 if shards else 0
    saved = _LAYOUTS[stage] if saved_by_deepspeed(checkpoint) else _UNSHARDED
    wanted = _UNSHARDED if deepspeed is None else _LAYOUTS[zero_stage(deepspeed)]
    if saved != wanted and not (saved == _UNSHARDED and zero_stage(deepspeed)):
        raise InputError(
            f"{checkpoint} was saved with {saved}, so its optimizer cannot be resumed with {wanted} on {ranks} rank(s)."
            " Set `deepspeed` and the ranks as before, or start a new run from it with --model"
        )
    return shards not in (0, ranks)


def _convert(checkpoint: Path, target: Path) -> None:
    shards = next(checkpoint.rglob("*optim_states.pt")).parent
    log.info("Converting the optimizer state, to resume on another number of ranks")
    shutil.copytree(checkpoint / STATE, target / STATE, ignore=shutil.ignore_patterns(shards.name))
    command = [sys.executable, "-P", "-m", "deepspeed.checkpoint.ds_to_universal"]
    command += ["--input_folder", str(shards), "--output_folder", str(target / STATE / shards.name)]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"DS_ACCELERATOR": "cpu"})
    if done.returncode:
        reason = done.stderr.strip().rpartition("\n")[2] or f"exit status {done.returncode}"
        raise RunStopped(f"DeepSpeed could not convert {shards} ({reason}); it resumes on as many ranks as before")


def shard_state(engine: Any, folder: Path, parameters: Sequence[nn.Parameter]) -> None:
    """Give a new ZeRO engine the fp32 weights and AdamW moments that training without DeepSpeed saved in `folder`.

    `parameters` are in AdamW's order, and have had `load_trainable` before they were sharded.
    """
    from deepspeed.utils import safe_set_full_fp32_param, safe_set_local_fp32_param

    def scatter(parameter: Any, whole: Tensor) -> None:
        if engine.zero_optimization_stage() < 3:
            return safe_set_full_fp32_param(parameter, whole)
        size = parameter.ds_tensor.numel()  # The last ranks' shards are padded.
        shard = whole.flatten()[engine.global_rank * size :][:size]
        safe_set_local_fp32_param(parameter, nn.functional.pad(shard, (0, size - len(shard))))

    zero, saved = engine.optimizer, torch.load(folder / "optimizer.pt", "cpu", weights_only=True, mmap=True)["state"]
    flats = (
        zero.single_partition_of_fp32_groups
        if engine.zero_optimization_stage() < 3
        else zero.fp32_partitioned_groups_flat
    )
    step = max((state["step"] for state in saved.values()), default=torch.zeros(()))
    names = {parameter: name for name, parameter in trainable(engine.module).items()}
    weights = load_file(folder / "trainable.safetensors")
    # ZeRO makes AdamW's state only in its first step, so each moment is laid out by way of the flat fp32 weights.
    for moment in ("exp_avg", "exp_avg_sq"):
        for index, parameter in enumerate(parameters):
            unused = index not in saved
            scatter(parameter, torch.zeros_like(weights[names[parameter]]) if unused else saved[index][moment])
        for flat in flats:
            zero.optimizer.state[flat] |= {moment: flat.detach().clone(), "step": step.to(flat.device, copy=True)}
    for parameter in parameters:
        scatter(parameter, weights[names[parameter]])
