"""How far a HybridRL run has come: where it starts, and what a checkpoint notes for the next start."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from hybridlink.errors import InputError, RunStopped
from hybridlink.training.integrity import STATE, seal
from hybridlink.training.rl.config import RLConfig
from hybridlink.training.run_folder import RunFolder, step_of
from hybridlink.utils.console import log
from hybridlink.utils.files import new_folder, read_json, write_json

_FILE = "progress.json"


@dataclass(frozen=True)
class Progress:
    step: int = 0
    prompts: int = 0  # that those steps have taken


def finished_steps(run: RunFolder) -> int:
    """Those behind `final`. A run that is being extended keeps its `final` until the new one takes its place."""
    return read_json(run.final / "hybridlink.json")["recipe"][-1]["steps"] if run.final.exists() else 0


def starting_point(run: RunFolder, steps: int) -> tuple[Path | None, Progress]:
    """The checkpoint, if any, from which the run goes on to `steps` steps. What was logged after it is dropped."""
    finished, checkpoint = finished_steps(run), next(reversed(run.checkpoints()), None)
    done = step_of(checkpoint) if checkpoint else 0
    if steps < max(done, finished):
        raise InputError(f"steps: {run.path} has done {max(done, finished)} already; ask for more, or for --overwrite")
    if finished and not checkpoint:
        raise InputError(
            f"{run.path} is finished and has no checkpoint with its optimizer, so it cannot be extended. "
            f"To train on with a new optimizer: --model {run.final} --output ANOTHER_FOLDER"
        )
    run.rewind(done)
    if checkpoint is None:
        return None, Progress()
    log.info("Resuming from %s", checkpoint)
    return checkpoint, Progress(done, read_json(checkpoint / STATE / _FILE)["prompts"])


def updates_made(run: RunFolder) -> int:
    return sum(row.get("updates", 0) for row in run.read("metrics.jsonl"))


class Checkpointer:
    """`save(folder, with_state)` has the learner write itself."""

    def __init__(
        self,
        config: RLConfig,
        run: RunFolder,
        save: Callable[[Path, bool], None],
        start: Progress,
        stop: threading.Event,
    ) -> None:
        self._config, self._run, self._save_learner, self._stop = config, run, save, stop
        self.done = self._saved = start

    def after_step(self, done: Progress) -> None:
        """The last step is saved too, so that the run can be extended."""
        self.done = done
        if done.step % self._config.save_every == 0 or done.step == self._config.steps:
            self._save()

    @contextmanager
    def saving_if_interrupted(self) -> Iterator[None]:
        """For work that leaves the learner as it was after the last step, which a failure or SIGTERM need not lose.

        A run that failed before its first update saves nothing, so that it can start again with other settings.
        """
        try:
            yield
        except Exception:
            if self._stop.is_set():
                self._save()
                raise RunStopped(f"stopped on request after step {self.done.step}; the same command resumes") from None
            if updates_made(self._run):
                self._save()
            raise

    def _save(self) -> None:
        if self.done == self._saved:
            return
        with new_folder(self._run.checkpoint(self.done.step)) as folder:
            self._save_learner(folder, True)
            write_json(folder / STATE / _FILE, {"prompts": self.done.prompts})
            seal(folder)
        self._saved = self.done
        self._run.prune(self._config.keep_last)
