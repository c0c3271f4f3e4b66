"""A run folder: the config, versions, metrics and checkpoints of one training run."""

import json
import platform
import shutil
import signal
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import yaml

from hybridlink.config.loader import differences, read_yaml
from hybridlink.errors import InputError, check_format_version
from hybridlink.training.config import TrainingConfig
from hybridlink.utils.files import discard, locked, read_json, write_json, write_jsonl, write_text

FORMAT_VERSION = 1
STATE = "state"  # the folder of a checkpoint that holds what resuming needs
_PACKAGES = ("hybridlink", "torch", "transformers", "trl", "peft", "accelerate", "deepspeed", "ray", "vllm")
_CONTENTS = ("final", "best", "stages", "checkpoints", "logs", "metrics.jsonl", "samples.jsonl", "config.yaml")
# Keys that may differ when a run is resumed, as they do not alter what it learns.
_FREE_KEYS = {"output", "save_every", "keep_last", "report_to", "ray_address", "gradient_checkpointing"}


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.final = path / "final"
        self.best = path / "best"

    @contextmanager
    def claim(self, kind: str, config: TrainingConfig, overwrite: bool, sandbox: str | None) -> Iterator[None]:
        """Start the run, or check that `config` continues the one that is here. One process at a time may."""
        with locked(self.path, "training"):
            self._open(kind, config, overwrite, sandbox)
            for unfinished in (self.path / "checkpoints").glob(".*"):
                shutil.rmtree(unfinished, ignore_errors=True)
            yield

    def _open(self, kind: str, config: TrainingConfig, overwrite: bool, sandbox: str | None) -> None:
        values = config.model_dump(mode="json")
        present = [self.path / name for name in _CONTENTS if (self.path / name).exists()]
        if not (self.path / "run.json").exists():
            if present:
                raise InputError(f"{self.path} holds {present[0].name} but is not a run folder; choose another output")
        elif overwrite or not any(part.is_dir() and part.name != "logs" for part in present):  # nothing saved yet
            if any(Path(config.model).resolve().is_relative_to(part.resolve()) for part in present):
                raise InputError(f"--overwrite would delete the model to train, {config.model}; choose another output")
            for part in present:
                discard(part) if part.is_dir() else part.unlink()
        else:
            self._check_same_run(values)
            return
        versions = {"python": platform.python_version()}
        for package in _PACKAGES:
            with suppress(metadata.PackageNotFoundError):
                versions[package] = metadata.version(package)
        record = {"format_version": FORMAT_VERSION, "kind": kind, "sandbox": sandbox, "versions": versions}
        write_json(self.path / "run.json", record)
        write_text(self.path / "config.yaml", [yaml.safe_dump(values, sort_keys=False)])

    def _check_same_run(self, values: dict[str, Any]) -> None:
        check_format_version(read_json(self.path / "run.json").get("format_version"), FORMAT_VERSION, self.path)
        stored = read_yaml(self.path / "config.yaml")
        if changed := next(differences({k: v for k, v in stored.items() if k not in _FREE_KEYS}, values), None):
            raise InputError(f"{self.path} holds a run with another {changed}; choose another output, or --overwrite")

    def checkpoint(self, step: int, stage: str = "step") -> Path:
        return self.path / "checkpoints" / f"{stage}-{step}"

    def checkpoints(self, stage: str = "step") -> list[Path]:
        """Whole checkpoints, oldest first. One that is being written has another name."""
        found = (self.path / "checkpoints").glob(f"{stage}-*")
        return sorted((path for path in found if path.name.rpartition("-")[2].isdigit()), key=step_of)

    def prune(self, keep: int, stage: str = "step") -> None:
        checkpoints = self.checkpoints(stage)
        for path in checkpoints[: max(0, len(checkpoints) - keep)]:
            discard(path)

    def append(self, name: str, records: Iterable[dict[str, Any]]) -> None:
        with (self.path / name).open("a", encoding="utf-8") as file:
            file.writelines(json.dumps(record) + "\n" for record in records)

    def read(self, name: str) -> list[dict[str, Any]]:
        """What was appended, without a last line that is not whole yet, or that a crash cut short."""
        path, records = self.path / name, []
        for number, line in enumerate(path.read_bytes().split(b"\n")[:-1] if path.exists() else (), 1):
            try:
                records.append(json.loads(line))
                int(records[-1]["step"])
            except (ValueError, KeyError, TypeError):
                raise InputError(f"{path}, line {number}: not a JSON record with a `step`") from None
        return records

    def rewind(self, step: int, stage: str | None = None) -> None:
        """Forget what was logged after the checkpoint that the run resumes from."""
        for name in ("metrics.jsonl", "samples.jsonl"):
            if (self.path / name).exists():
                kept = [row for row in self.read(name) if row.get("stage") != stage or row["step"] <= step]
                write_jsonl(self.path / name, kept)

    def is_best(self, accuracy: float) -> bool:
        record = self.best / "validation.json"
        return not record.exists() or accuracy > read_json(record)["accuracy"]

    def note_validation(self, folder: Path, step: int, accuracy: float) -> None:
        """Write, in the folder that is to become `best`, what later ones have to beat."""
        write_json(folder / "validation.json", {"step": step, "accuracy": accuracy})


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.rpartition("-")[2])


@contextmanager
def termination_request() -> Iterator[threading.Event]:
    """An event that SIGTERM sets, so that training can save before it stops."""
    requested = threading.Event()
    if threading.current_thread() is not threading.main_thread():
        yield requested
        return
    previous = signal.signal(signal.SIGTERM, lambda *_: requested.set())
    try:
        yield requested
    finally:
        signal.signal(signal.SIGTERM, previous)
