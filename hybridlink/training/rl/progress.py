"""These functions find where a HybridRL run starts, and save the checkpoints that it can resume from."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from hybridlink.errors import InputError, RunStopped
from hybridlink.training.integrity import STATE, seal
from hybridlink.training.run_folder import RunFolder, step_of
from hybridlink.utils.console import log
from hybridlink.utils.files import discard, new_folder, read_json, write_json

_FILE = "progress.json"


@dataclass(frozen=True)
class Progress:
    step: int = 0
    prompts: int = 0  # The steps so far have taken this many prompts.


def finished_steps(run: RunFolder) -> int:
    """Return the number of steps that `final` was trained for. It stays in place while a run is being extended."""
    return read_json(run.final / "hybridlink.json")["recipe"][-1]["steps"] if run.final.exists() else 0


def starting_point(run: RunFolder, steps: int) -> tuple[Path | None, Progress]:
    """Find the checkpoint, if any, from which the run goes on to `steps` steps. Drop what was logged after it."""
    finished, checkpoint = finished_steps(run), next(reversed(run.checkpoints()), None)
    done = step_of(checkpoint) if checkpoint else 0
    if steps < max(done, finished):
        raise InputError(f"steps: {run.path} has done {max(done, finished)} already; ask for more, or for --overwrite")
    if finished and not checkpoint:
        raise InputError(
            f"{run.path} is finished and has no checkpoint with its optimizer, so it cannot be extended. "
            f"To train on with a new optimizer: --model {run.final} --output ANOTHER_FOLDER"
        )
    if checkpoint is None:
        run.rewind(-1)  # The starting model's validation, at step 0, is done again too.
        return None, Progress()
    run.rewind(done)
    log.info("Resuming from %s", checkpoint)
    return checkpoint, Progress(done, read_json(checkpoint / STATE / _FILE)["prompts"])


def best_step(run: RunFolder) -> int | None:
    return read_json(run.best / "validation.json")["step"] if run.best.exists() else None


def updates_made(run: RunFolder) -> int:
    return sum(row.get("updates", 0) for row in run.read("metrics.jsonl"))


class Checkpointer:
    """`save(folder, with_state)` has the learner write itself. The training loop keeps `done` up to date."""

    def __init__(
        self, run: RunFolder, save: Callable[[Path, bool], None], start: Progress, keep_last: int, stop: threading.Event
    ) -> None:
        self._run, self._save_learner, self._keep_last, self._stop = run, save, keep_last, stop
        self.done = self._saved = start

    def save(self) -> None:
        if self.done == self._saved:
            return
        with new_folder(self._run.checkpoint(self.done.step)) as folder:
            self._save_learner(folder, True)
            write_json(folder / STATE / _FILE, {"prompts": self.done.prompts})
            seal(folder)
        self._saved = self.done
        self._run.prune(self._keep_last)

    @contextmanager
    def saving_if_interrupted(self) -> Iterator[None]:
        """Save the finished steps if this block, which must not change the learner, fails or meets SIGTERM.

        A run that fails before its first update keeps no weights, so that it can start again with other settings.
        """
        try:
            yield
        except Exception:
            if self._stop.is_set():
                self.save()
                raise RunStopped(f"stopped on request after step {self.done.step}; the same command resumes") from None
            if updates_made(self._run):
                self.save()
            elif not self._saved.step and best_step(self._run) == 0:
                discard(self._run.best)  # It holds only a copy of the starting model.
            raise
