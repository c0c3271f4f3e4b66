"""An evaluation's folder holds the episodes so far, what they were made with, and the results of finished runs."""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from eval.runner.options import EvalOptions
from hybridlink.config.loader import differences, validate
from hybridlink.data.fingerprint import Fingerprint, changed_input
from hybridlink.errors import InputError, check_format_version
from hybridlink.utils.files import append_jsonl, locked, read_json, write_json, write_jsonl, write_text
from hybridlink.utils.results import FORMAT_VERSION, Record, read_results, results_page, variant

EPISODES, SUMMARY, PAGE, PROGRESS = "episodes.jsonl", "summary.json", "results.md", "progress.json"
# These settings change no episode, or their effect on each run is checked separately.
_FREE_KEYS = {"engine", "device", "dtype", "vllm", "workers", "ray_address", "price", "judge", "retry_failed"}
_FREE_KEYS |= {"data", "config", "split", "columns", "samples", "max_samples", "confidence", "backend", "endpoint"}
_NOTE_SECONDS = 2  # A kill loses no episode, and at most this much of the time that was counted for them.


class Label(NamedTuple):
    model: str
    task: str
    method: str
    confidence: float | None = None  # Only merged thoughts have one.

    @classmethod
    def of(cls, record: Record) -> "Label":
        return cls(record["model"], record["task"], record["method"], record.get("confidence"))

    @property
    def variant(self) -> str:
        return variant(self._asdict())

    def __str__(self) -> str:
        return f"{self.model} on {self.task} ({self.variant})"


@dataclass
class Run:
    """A run is one model on one task by one method. It may be unfinished."""

    label: Label
    how: Record = field(default_factory=dict)
    seconds: float = 0
    device_seconds: float = 0
    episodes: dict[tuple[int, int], Record] = field(default_factory=dict)  # The key is (problem, sample).


def read_episodes(path: Path) -> dict[Label, dict[tuple[int, int], Record]]:
    """A later line replaces an earlier one of the same episode. A last line that a crash cut short is left out."""
    runs: dict[Label, dict[tuple[int, int], Record]] = {}
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            try:
                record = json.loads(line)
                runs.setdefault(Label.of(record), {})[record["index"], record["sample"]] = record
            except (ValueError, KeyError, TypeError):
                if line.endswith(b"\n") and line.strip():
                    raise InputError(f"{path}, line {number}: not the record of an evaluation's episode") from None
    return runs


def _deciding(settings: Record, where: Path) -> Record:
    """Return the settings that decide the episodes. A key that is not stored counts as its default."""
    keys = settings.keys() & EvalOptions.model_fields.keys() - _FREE_KEYS
    options = validate(EvalOptions, {key: settings[key] for key in keys}, str(where))
    free: Record = {"environment_limits": {"processes", "timeout"}, "reward_functions": {"__all__": {"processes"}}}
    return options.model_dump(mode="json", exclude=free)


@contextmanager
def open_folder(path: Path, settings: Record, overwrite: bool) -> Iterator["Folder"]:
    with locked(path, "evaluating"):
        yield Folder(path, settings, overwrite)


class Folder:
    def __init__(self, path: Path, settings: Record, overwrite: bool) -> None:
        self.path, self._settings = path, settings
        self._inputs: Fingerprint = {}
        self._runs: dict[Label, Run] = {}
        self._results: dict[Label, Record] = {}
        self._noted = 0.0
        found = [name for name in (SUMMARY, PAGE, EPISODES, PROGRESS) if (path / name).exists()]
        self._outdated = found if overwrite else []  # They stay until the first write, as the command may be refused.
        if PROGRESS in found and not overwrite:
            self._read()
        elif found and not overwrite:
            raise self.refusal(f"{found[0]}, but no {PROGRESS} to resume from")

    def run(self, label: Label) -> Run:
        return self._runs.setdefault(label, Run(label))

    def forget_changed(self, model: str, digest: str) -> None:
        """Drop the runs of `model` that were made with another checkpoint, so that they are made again."""
        for label, run in list(self._runs.items()):
            if label.model == model and run.how.get("config_digest") != digest:
                del self._runs[label]
                self._results.pop(label, None)
                self._tidy_episodes()

    def refusal(self, what: str) -> InputError:
        return InputError(f"{self.path} holds {what}; choose another --out, or discard it with --overwrite")

    def require_same_inputs(self, inputs: Fingerprint) -> None:
        """Refuse to go on if the code or the corpus behind the stored episodes has changed."""
        if any(run.episodes for run in self._runs.values()) and (changed := changed_input(self._inputs, inputs)):
            raise self.refusal(f"an evaluation from before {changed} changed")
        self._inputs = inputs

    def require_same(self, run: Run, how: Record) -> None:
        """Add to what is known of a run, unless its episodes were made in another way."""
        how = json.loads(json.dumps(how))  # Tuples become lists, as they do when the file is read back.
        known = {key: value for key, value in run.how.items() if key in how and key not in _FREE_KEYS}
        if run.episodes and (changed := next(differences(known, {key: how[key] for key in known}), None)):
            raise self.refusal(f"{run.label} with another {changed}")
        run.how |= how

    def add(self, run: Run, record: Record) -> None:
        if not run.episodes or time.monotonic() - self._noted > _NOTE_SECONDS:
            self.note_progress()
        run.episodes[record["index"], record["sample"]] = record
        append_jsonl(self.path / EPISODES, [record])

    def note_progress(self) -> None:
        while self._outdated:
            (self.path / self._outdated.pop(0)).unlink()
        runs = [
            run.label._asdict() | {"how": run.how, "seconds": run.seconds, "device_seconds": run.device_seconds}
            for run in self._runs.values()
        ]
        header = {"format_version": FORMAT_VERSION, "settings": self._settings, "inputs": self._inputs}
        write_json(self.path / PROGRESS, header | {"runs": runs})
        self._noted = time.monotonic()

    def finish(self, result: Record) -> None:
        self._results[Label.of(result)] = result
        results = list(self._results.values())
        self.note_progress()
        self._tidy_episodes()
        summary = {"format_version": FORMAT_VERSION, "settings": self._settings, "results": results}
        write_json(self.path / SUMMARY, summary)
        write_text(self.path / PAGE, [results_page(results), "\n"])

    def _tidy_episodes(self) -> None:
        records = (run.episodes[key] for run in self._runs.values() for key in sorted(run.episodes))
        write_jsonl(self.path / EPISODES, records)

    def _read(self) -> None:
        progress: dict[str, Any] = read_json(self.path / PROGRESS)
        check_format_version(progress.get("format_version"), FORMAT_VERSION, self.path / PROGRESS)
        episodes = read_episodes(self.path / EPISODES) if (self.path / EPISODES).exists() else {}
        try:
            settings, self._inputs = dict(progress["settings"].items()), dict(progress.get("inputs", {}).items())
            stored = {Label.of(run): (run["how"], run["seconds"], run["device_seconds"]) for run in progress["runs"]}
            self._runs = {label: Run(label, *stored[label], records) for label, records in episodes.items()}
        except (KeyError, TypeError, AttributeError):
            raise self.refusal(f"a {PROGRESS} that is not that of its episodes") from None
        if (self.path / SUMMARY).exists():
            self._results = {Label.of(result): result for result in read_results(self.path / SUMMARY)}
        if self._settings.get("step_rule") == "original":  # A folder that stores no step rule was made under this one.
            settings.setdefault("step_rule", "original")
        before, now = (_deciding(values, self.path / PROGRESS) for values in (settings, self._settings))
        if (episodes or self._results) and (changed := next(differences(before, now), None)):
            raise self.refusal(f"an evaluation with another {changed}")
        if (self.path / EPISODES).exists():
            self._tidy_episodes()  # Otherwise the next line would be joined to one that was cut short.
