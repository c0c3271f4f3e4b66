"""A run resumes on another number of ranks through DeepSpeed's universal checkpoint."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hybridlink.errors import InputError, RunStopped
from hybridlink.training.integrity import STATE
from hybridlink.utils.console import log

# A state opens only under the layout that saved it. Offloading makes no difference.
_UNSHARDED = "no DeepSpeed"
_LAYOUTS = {0: "DeepSpeed without ZeRO", 1: "ZeRO-1 or ZeRO-2", 2: "ZeRO-1 or ZeRO-2", 3: "ZeRO-3"}


def saved_shards(checkpoint: Path) -> int:
    """Count the ranks among which ZeRO had divided the optimizer. Without ZeRO there are none."""
    return len([*checkpoint.rglob("*optim_states.pt")])


@contextmanager
def resumable(
    checkpoint: Path | None, deepspeed: dict[str, Any] | None, ranks: int
) -> Iterator[tuple[Path | None, dict[str, Any] | None]]:
    """Yield the folder and the DeepSpeed config with which `ranks` ranks load `checkpoint`. The driver calls this."""
    if not (checkpoint and needs_resharding(checkpoint, deepspeed, ranks) and deepspeed):
        yield checkpoint, deepspeed
        return
    try:
        yield to_universal(checkpoint), load_universal(deepspeed)
    finally:
        shutil.rmtree(universal_folder(checkpoint), ignore_errors=True)


def needs_resharding(checkpoint: Path, deepspeed: dict[str, Any] | None, ranks: int) -> bool:
    """Tell whether the state has to go through `to_universal` first. Raise if it cannot be loaded in any way."""
    saved = _saved_layout(checkpoint)
    wanted = _UNSHARDED if deepspeed is None else _LAYOUTS[deepspeed.get("zero_optimization", {}).get("stage", 0)]
    if saved != wanted:
        raise InputError(
            f"{checkpoint} was saved with {saved}, so its optimizer cannot be resumed with {wanted} on {ranks} rank(s)."
            " Set `deepspeed` and the ranks as before, or start a new run from it with --model"
        )
    return saved_shards(checkpoint) not in (0, ranks)


def universal_folder(checkpoint: Path) -> Path:
    """The folder is hidden, so that the next run clears it away if this one is killed."""
    return checkpoint.with_name(".universal")


def load_universal(deepspeed: dict[str, Any]) -> dict[str, Any]:
    """Return the DeepSpeed config under which a universal checkpoint loads."""
    return deepspeed | {"checkpoint": deepspeed.get("checkpoint", {}) | {"load_universal": True}}


def to_universal(checkpoint: Path) -> Path:
    """Write the checkpoint's state to `universal_folder`, with a file for each parameter. One process calls this."""
    shards = next(checkpoint.rglob("*optim_states.pt")).parent
    target = universal_folder(checkpoint)
    log.info("Converting the optimizer state of %d rank(s), to resume on another number", saved_shards(checkpoint))
    shutil.copytree(checkpoint / STATE, target / STATE, ignore=shutil.ignore_patterns(shards.name), dirs_exist_ok=True)
    command = [sys.executable, "-P", "-m", "deepspeed.checkpoint.ds_to_universal"]
    command += ["--input_folder", str(shards), "--output_folder", str(target / STATE / shards.name)]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"DS_ACCELERATOR": "cpu"})
    if done.returncode:
        shutil.rmtree(target)
        reason = done.stderr.strip().rpartition("\n")[2] or f"exit status {done.returncode}"
        raise RunStopped(f"DeepSpeed could not convert {shards} ({reason}); it resumes on as many ranks as before")
    return target


def _saved_layout(checkpoint: Path) -> str:
    if any(checkpoint.rglob("zero_pp_rank_*_model_states.pt")):
        return _LAYOUTS[3]
    if any(checkpoint.rglob("*_model_states.pt")):
        return _LAYOUTS[2 if saved_shards(checkpoint) else 0]
    return _UNSHARDED
