"""These functions train from Python. Every config key is a keyword argument, and wins over the `config` file."""

import importlib.util
import os
import subprocess
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from hybridlink.config.loader import merge, read_config, validate
from hybridlink.data.sources import as_list
from hybridlink.data.staging import Code, Data, Reward, Staging
from hybridlink.errors import InputError, RunStopped
from hybridlink.training.rl.config import RLConfig
from hybridlink.training.run_folder import RunFolder
from hybridlink.training.sft import launch
from hybridlink.training.sft.config import SFTConfig
from hybridlink.utils.files import write_text

PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class TrainingRun:
    """Wherever a model is asked for, a finished run stands for its final checkpoint."""

    path: Path
    final: Path
    best: Path | None  # Validation chose this checkpoint.
    metrics: list[dict[str, Any]] = field(repr=False)  # These are the rows of metrics.jsonl.

    def __fspath__(self) -> str:
        return os.fspath(self.final)


def train_sft(
    model: PathLike | None = None,
    data: Data | Mapping[str, Any] | None = None,
    output: PathLike | None = None,
    *,
    config: PathLike | None = None,
    validation: Data | Mapping[str, Any] | None = None,
    nproc: int | None = None,
    overwrite: bool = False,
    **settings: Any,
) -> TrainingRun:
    """Teach `model` the hybrid format on the trajectories in `data`. The same call resumes a run that was stopped.

    It trains in `nproc` processes, by default one for each GPU. In a script that torchrun started, it is one rank.
    """
    import torch

    with launch.process_group() as (rank, ranks):
        values, staging = _values(config, model, data, output, validation, settings, writes=rank == 0)
        checked = validate(SFTConfig, values, "train_sft")
        nproc = nproc or max(1, torch.cuda.device_count())
        if launch.needs_launcher(checked, nproc):
            _launch(checked, staging.folder / "sft.yaml", nproc, overwrite)
        else:
            launch.barrier()
            _train_of("train_sft")(checked, overwrite, rank, ranks)
            launch.barrier()
    return _finished(checked.output)


def train_rl(
    model: PathLike | None = None,
    data: Data | Mapping[str, Any] | None = None,
    output: PathLike | None = None,
    *,
    config: PathLike | None = None,
    validation: Data | Mapping[str, Any] | None = None,
    reward_functions: Reward | Iterable[Reward] = (),
    environment: Code | Mapping[str, Code] | None = None,
    tools: Iterable[Code] | None = None,
    overwrite: bool = False,
    **settings: Any,
) -> TrainingRun:
    """Improve a HybridSFT checkpoint on the problems in `data`. The same call resumes; more `steps` extend a run.

    Reward functions, tools and environment classes run in processes of their own, on copies of what they refer to.
    """
    values, staging = _values(config, model, data, output, validation, settings)
    values = merge(values, staging.tools(tools) | staging.environment(environment))
    if functions := staging.rewards(reward_functions):
        named = as_list((values.get("reward") or {}).get("functions", ()))
        values = merge(values, {"reward": {"functions": [*named, *functions]}})
    checked = validate(RLConfig, values, "train_rl")
    _train_of("train_rl")(checked, overwrite)
    return _finished(checked.output)


def _values(
    config: PathLike | None,
    model: PathLike | None,
    data: Any,
    output: PathLike | None,
    validation: Any,
    settings: dict[str, Any],
    writes: bool = True,
) -> tuple[dict[str, Any], Staging]:
    paths = {key: os.fspath(value) for key, value in {"model": model, "output": output}.items() if value is not None}
    values = merge(read_config(Path(config)) if config else {}, settings | paths)
    if "output" not in values:
        raise InputError("name the run's folder: give `output`, or a `config` that has it")
    staging = Staging(Path(values["output"]), writes)
    if data is not None:
        values["data"] = _source(data, "data", staging)
    if validation is not None:
        keys = validation if isinstance(validation, Mapping) and "data" in validation else {"data": validation}
        source = _source(keys["data"], "validation", staging)
        values["validation"] = merge(values.get("validation"), dict(keys)) | {"data": source}
    return values, staging


def _source(data: Any, key: str, staging: Staging) -> dict[str, Any]:
    """Rows may also stand under `path`, beside a source's other keys."""
    keys = data if isinstance(data, Mapping) and "path" in data else {"path": data}
    return {**keys, "path": staging.data(keys["path"], key)}


def _train_of(script: str) -> Callable[..., None]:
    """Load a script's `train` from its file, since the user's own script may well have the same name."""
    spec = importlib.util.spec_from_file_location(f"_{script}", Path(__file__).parents[2] / f"{script}.py")
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.train


def _launch(config: SFTConfig, file: Path, nproc: int, overwrite: bool) -> None:
    write_text(file, [yaml.safe_dump(config.model_dump(mode="json"))])
    command = [sys.executable, "-P", "-m", "hybridlink", "sft", f"--config={file}", f"--nproc={nproc}"]
    if status := subprocess.run([*command, *["--overwrite"] * overwrite]).returncode:
        raise RunStopped(f"the ranks of {config.output} ended with status {status}; their error is above")


def _finished(output: Path) -> TrainingRun:
    run = RunFolder(output)
    return TrainingRun(output, run.final, run.best if run.best.exists() else None, run.read("metrics.jsonl"))
