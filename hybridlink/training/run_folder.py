"""A run folder holds the config, fingerprint, metrics and checkpoints of one training run."""

import json
import platform
import shutil
import signal
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

from hybridlink.config.loader import read_config
from hybridlink.data.fingerprint import SANDBOX, changed_input
from hybridlink.errors import InputError, check_format_version
from hybridlink.training.config import TrainingConfig
from hybridlink.training.integrity import damage
from hybridlink.training.resuming import changed_setting, run_fingerprint
from hybridlink.utils.console import log
from hybridlink.utils.files import (
    append_jsonl,
    discard,
    locked,
    publish,
    read_json,
    write_json,
    write_jsonl,
    write_text,
)
from hybridlink.utils.installation import installed_version
from hybridlink.utils.outputs import own_files, remove_own

FORMAT_VERSION = 1
_PACKAGES = ("hybridlink", "torch", "transformers", "trl", "peft", "accelerate", "deepspeed", "ray", "vllm")
# A run writes these, and never touches anything else in its folder.
_WEIGHTS = ("final", "best", "stages", "checkpoints")
_RECORDS = ("metrics.jsonl", "samples.jsonl", "config.yaml", "logs/**/events.out.tfevents.*")


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.final = path / "final"
        self.best = path / "best"

    @contextmanager
    def claim(self, kind: str, config: TrainingConfig, overwrite: bool, sandbox: str | None) -> Iterator[None]:
        """Lock the folder, and start the run or check that `config` continues the one that is here.

        Inside the block, `checkpoints` lists only whole checkpoints.
        """
        with locked(self.path, "training"):
            self._open(kind, config, overwrite, sandbox)
            for unfinished in (self.path / "checkpoints").glob(".*"):
                shutil.rmtree(unfinished, ignore_errors=True)
            self._set_aside_damaged(kind)
            yield

    def _open(self, kind: str, config: TrainingConfig, overwrite: bool, sandbox: str | None) -> None:
        if not (self.path / "run.json").exists():
            if present := own_files(self.path, _WEIGHTS + _RECORDS):
                raise InputError(f"{self.path} holds {present[0].name} but is not a run folder; choose another output")
        elif (saved := own_files(self.path, _WEIGHTS)) and not overwrite:
            self._continue(config, sandbox)
            return
        elif any(Path(config.model).resolve().is_relative_to(part.resolve()) for part in saved):
            raise InputError(f"--overwrite would delete the model to train, {config.model}; choose another output")
        inputs = run_fingerprint(config, sandbox)
        remove_own(self.path, _WEIGHTS + _RECORDS)
        versions = {name: version for name in _PACKAGES if (version := installed_version(name))}
        versions["python"] = platform.python_version()
        record = {"format_version": FORMAT_VERSION, "kind": kind, "sandbox": sandbox, "versions": versions}
        write_json(self.path / "run.json", record | {"fingerprint": inputs})
        self._write_config(config)

    def _continue(self, config: TrainingConfig, sandbox: str | None) -> None:
        record = read_json(self.path / "run.json")
        check_format_version(record.get("format_version"), FORMAT_VERSION, self.path)
        stored, free = read_config(self.path / "config.yaml"), []
        if "fingerprint" not in record:
            # Such a folder has hashes of its data at most, and its validation did not inherit the run's rules.
            known = record.pop("inputs", {}) | {SANDBOX: record.get("sandbox")}
            record["fingerprint"] = {name: digest for name, digest in known.items() if digest}
            free = ["validation.rules*"]
        advice = "choose another output, or --overwrite"
        if changed := changed_setting(stored, config, str(self.path / "config.yaml"), free):
            raise InputError(f"{self.path} holds a run with another {changed}; {advice}")
        inputs = run_fingerprint(config, sandbox)
        if changed := changed_input(record["fingerprint"], inputs):
            raise InputError(f"{changed} has changed since the run in {self.path} began; restore it, {advice}")
        if not self.final.exists() or dict(config).get("steps", 0) > stored.get("steps", 0):
            write_json(self.path / "run.json", record | {"fingerprint": inputs})
            self._write_config(config)

    def _write_config(self, config: TrainingConfig) -> None:
        write_text(self.path / "config.yaml", [yaml.safe_dump(config.model_dump(mode="json"), sort_keys=False)])

    def _set_aside_damaged(self, kind: str) -> None:
        """Rename the checkpoints after the last whole one, which the run then resumes from."""
        for stage in {path.name.rpartition("-")[0] for path in (self.path / "checkpoints").glob("*-*")}:
            faults: dict[Path, str] = {}
            for checkpoint in reversed(self.checkpoints(stage)):
                if not (fault := damage(checkpoint, kind)):
                    for damaged, fault in faults.items():
                        publish(damaged, kept := damaged.with_suffix(".damaged"))
                        log.warning("%s. That checkpoint is now %s, and %s takes its place.", fault, kept, checkpoint)
                    break
                faults[checkpoint] = fault
            else:
                if faults and not self.final.exists():
                    raise InputError(
                        f"{next(iter(faults.values()))}, and no earlier checkpoint is whole. Restore the file, or "
                        f"remove {self.path / 'checkpoints'} to start {stage if kind == 'sft' else 'the run'} again"
                    )

    def checkpoint(self, step: int, stage: str = "step") -> Path:
        return self.path / "checkpoints" / f"{stage}-{step}"

    def checkpoints(self, stage: str = "step") -> list[Path]:
        """List the checkpoints, oldest first. One that is being written, or was found damaged, has another name."""
        found = (self.path / "checkpoints").glob(f"{stage}-*")
        return sorted((path for path in found if path.name.rpartition("-")[2].isdigit()), key=step_of)

    def prune(self, keep: int, stage: str = "step") -> None:
        checkpoints = self.checkpoints(stage)
        for path in checkpoints[: max(0, len(checkpoints) - keep)]:
            discard(path)

    def append(self, name: str, records: Iterable[dict[str, Any]]) -> None:
        append_jsonl(self.path / name, records)

    def read(self, name: str) -> list[dict[str, Any]]:
        """Read the appended records, without a last line that is still being written or that a crash cut short."""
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

    def is_best(self, accuracy: float, reward: float | None = None) -> bool:
        """Compare with `best/` by `reward` if both have one, and otherwise by accuracy."""
        if not (self.best / "validation.json").exists():
            return True
        best = read_json(self.best / "validation.json")
        return accuracy > best["accuracy"] if reward is None or "reward" not in best else reward > best["reward"]

    def note_validation(self, folder: Path, step: int, accuracy: float, reward: float | None = None) -> None:
        """Write the scores that later validations must beat into the folder that will become `best/`."""
        scores = {"accuracy": accuracy} | ({} if reward is None else {"reward": reward})
        write_json(folder / "validation.json", {"step": step, **scores})


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.rpartition("-")[2])


@contextmanager
def termination_request() -> Iterator[threading.Event]:
    """Yield an event that SIGTERM sets, so that training can save before it stops."""
    requested = threading.Event()
    if threading.current_thread() is not threading.main_thread():
        yield requested
        return
    previous = signal.signal(signal.SIGTERM, lambda *_: requested.set())
    try:
        yield requested
    finally:
        signal.signal(signal.SIGTERM, previous)
