"""A training job is one run in TensorBoard, W&B or Trackio, through all its stages and resumes."""

import importlib.util
import json
import os
import secrets
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

from hybridlink.errors import InputError, suggest
from hybridlink.training.config import TrainingConfig
from hybridlink.training.run_folder import RunFolder
from hybridlink.utils.files import read_json, write_json
from hybridlink.utils.published import public_settings

_PROJECT = "hybridlink"
_STEP = "train/global_step"
Table = tuple[list[str], list[list[str]]]  # A table is its column names and its rows.


class _TensorBoard:
    def __init__(self, folder: Path, run_id: str, settings: dict[str, Any]) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._writer = SummaryWriter(os.path.expanduser(os.getenv("TENSORBOARD_LOGGING_DIR", folder / "logs")))
        self._writer.add_text("config", _code_block(json.dumps(settings, indent=2)))

    def log(self, step: int, values: dict[str, float], table: Table | None) -> None:
        for name, value in values.items():
            self._writer.add_scalar(name, value, step)
        if table:
            lines = (f"{name}: {cell}" for row in table[1] for name, cell in zip(table[0], row, strict=True))
            self._writer.add_text("episodes", _code_block("\n".join(lines)), step)
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()


class _WandB:
    def __init__(self, folder: Path, run_id: str, settings: dict[str, Any]) -> None:
        import wandb

        # By default W&B also uploads the command line, local paths, the git remote and the console's output.
        private = wandb.Settings(x_disable_meta=True, disable_git=True, save_code=False, console="off")
        where = {"project": os.getenv("WANDB_PROJECT", _PROJECT), "name": folder.name, "id": run_id}
        self._run = wandb.init(**where, resume="allow", config=settings, allow_val_change=True, settings=private)
        self._run.define_metric("*", step_metric=_STEP)  # W&B's own step cannot go back to a checkpoint.
        self._table = wandb.Table

    def log(self, step: int, values: dict[str, float], table: Table | None) -> None:
        episodes = {"episodes": self._table(columns=table[0], data=table[1])} if table else {}
        self._run.log({**values, **episodes, _STEP: step})

    def close(self) -> None:
        self._run.finish()


class _Trackio:
    def __init__(self, folder: Path, run_id: str, settings: dict[str, Any]) -> None:
        import trackio

        self._trackio = trackio
        name = f"{folder.name}-{run_id}"  # Trackio resumes a run by its name.
        trackio.init(_PROJECT, name, config=settings, resume="allow", capture_console=False)

    def log(self, step: int, values: dict[str, float], table: Table | None) -> None:
        episodes = {"episodes": self._trackio.Table(columns=table[0], data=table[1])} if table else {}
        self._trackio.log({**values, **episodes}, step=step)

    def close(self) -> None:
        self._trackio.finish()


_Backend = _TensorBoard | _WandB | _Trackio
# Each key is also a package's name.
TRACKERS: dict[str, type[_Backend]] = {"tensorboard": _TensorBoard, "wandb": _WandB, "trackio": _Trackio}


class Tracker:
    """This object sends the rows of `metrics.jsonl` to the trackers of `report_to`."""

    def __init__(self, run: RunFolder, backends: Sequence[_Backend]) -> None:
        self._run, self._backends = run, backends
        self._offsets: dict[str | None, int] = {}

    def log(self, row: Mapping[str, Any], episodes: Sequence[Mapping[str, Any]] = ()) -> None:
        """Log a row, and a table of `episodes`. A row with a `stage` counts its `step` on from the earlier stages."""
        if not self._backends:
            return
        step = self._steps_before(row.get("stage")) + row["step"]
        numbers = {name: value for name, value in row.items() if name != "step" and isinstance(value, int | float)}
        values = {
            name.replace("_", "/", 1) if name.startswith("eval_") else f"train/{name}": value
            for name, value in numbers.items()
        }
        table = ([*episodes[0]], [[*map(str, episode.values())] for episode in episodes]) if episodes else None
        for backend in self._backends:
            backend.log(step, values, table)

    def _steps_before(self, stage: str | None) -> int:
        if stage not in self._offsets:
            lengths = {row.get("stage"): row["step"] for row in self._run.read("metrics.jsonl")} | {stage: 0}
            self._offsets[stage] = sum([*lengths.values()][: [*lengths].index(stage)])
        return self._offsets[stage]


def check_trackers(names: Sequence[str]) -> None:
    for name in names:
        if name not in TRACKERS:
            raise InputError(f"report_to: no tracker is called {name!r}; {suggest(name, TRACKERS)}")
        if not importlib.util.find_spec(name):
            raise InputError(f"report_to: {name} is not installed; run `pip install {name}`")


@contextmanager
def tracking(config: TrainingConfig, run: RunFolder, rank: int = 0) -> Iterator[Tracker]:
    """Open the job's run in each tracker, inside `run.claim`. On other ranks than 0 the tracker does nothing."""
    if rank or not config.report_to:
        yield Tracker(run, ())
        return
    record = read_json(run.path / "run.json")
    if "tracker_id" not in record:
        write_json(run.path / "run.json", record := record | {"tracker_id": secrets.token_hex(4)})
    arguments = run.path, record["tracker_id"], public_settings(config.model_dump(mode="json"))
    with ExitStack() as stack:
        yield Tracker(run, [stack.enter_context(closing(TRACKERS[name](*arguments))) for name in config.report_to])


def _code_block(text: str) -> str:
    """TensorBoard renders Markdown, in which indented text stays as it is."""
    return textwrap.indent(text, "    ", lambda _: True)
