"""A checkpoint is whole if no file of it was lost, cut short or overwritten since it was saved."""

import json
import zipfile
from pathlib import Path

from safetensors import SafetensorError, safe_open

from hybridlink.utils.files import write_json

STATE = "state"  # This folder of a checkpoint holds what resuming needs.
_MANIFEST = f"{STATE}/files.json"
_MODEL = ["config.json", "hybridlink.json"]
_UNSHARDED = ["optimizer.pt", "trainable.safetensors"]
_STATE_OF = {"sft": ["trainer_state.json", "scheduler.pt"], "rl": ["progress.json"]}


def seal(checkpoint: Path) -> None:
    """List the files and their sizes. One rank calls this after all have written, before the folder is named."""
    files = {str(path.relative_to(checkpoint)): path.stat().st_size for path in checkpoint.rglob("*") if path.is_file()}
    write_json(checkpoint / _MANIFEST, files)


def damage(checkpoint: Path, kind: str) -> str | None:
    """Describe the first damaged file. Only sizes and headers are read, as a checkpoint may hold hundreds of GB."""
    for path in sorted(checkpoint.rglob("*")):
        if path.is_file() and not _opens(path):
            return f"{path} is damaged"
    for name, size in _expected(checkpoint, kind).items():
        if not (path := checkpoint / name).is_file():
            return f"{path} is missing"
        if size not in (None, path.stat().st_size):
            return f"{path} is damaged: it has {path.stat().st_size:,} bytes, and was saved with {size:,}"
    return None


def _expected(checkpoint: Path, kind: str) -> dict[str, int | None]:
    if (checkpoint / _MANIFEST).exists():
        return json.loads((checkpoint / _MANIFEST).read_bytes())
    sharded = any(checkpoint.rglob("*_states.pt"))  # DeepSpeed writes these files.
    return dict.fromkeys([*_MODEL, *(f"{STATE}/{name}" for name in _STATE_OF[kind] + _UNSHARDED * (not sharded))])


def _opens(path: Path) -> bool:
    try:
        if path.suffix == ".json":
            json.loads(path.read_bytes())
        elif path.suffix == ".safetensors":
            safe_open(path, "numpy")
        elif path.suffix in (".pt", ".pth"):
            zipfile.ZipFile(path).close()
    except (ValueError, SafetensorError, zipfile.BadZipFile):
        return False
    return True
