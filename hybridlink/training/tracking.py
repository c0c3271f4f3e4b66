"""Metrics to TensorBoard, W&B or Trackio for a loop that has no `Trainer`, through transformers' own callbacks."""

import importlib.util
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from hybridlink.errors import InputError, suggest

TRACKERS = ("tensorboard", "wandb", "trackio")  # each also the name of its package


def check_trackers(names: Sequence[str]) -> None:
    for name in names:
        if name not in TRACKERS:
            raise InputError(f"report_to: no tracker is called {name!r}; {suggest(name, TRACKERS)}")
        if not importlib.util.find_spec(name):
            raise InputError(f"report_to: {name} is not installed; run `pip install {name}`")


@contextmanager
def trackers(names: Sequence[str], run: Path) -> Iterator[Callable[[int, dict[str, float]], None]]:
    """A function that takes a step and its metrics."""
    if not names:
        yield lambda step, metrics: None
        return
    from transformers import TrainerControl, TrainerState, TrainingArguments
    from transformers.integrations import get_reporting_integration_callbacks

    arguments = TrainingArguments(str(run / "logs"), run_name=run.name, report_to=list(names), use_cpu=True)
    state = TrainerState()
    callbacks = [kind() for kind in get_reporting_integration_callbacks(list(names))]

    def send(event: str, **more: object) -> None:
        for callback in callbacks:
            getattr(callback, event)(arguments, state, TrainerControl(), model=None, **more)

    def report(step: int, metrics: dict[str, float]) -> None:
        state.global_step = step
        send("on_log", logs=metrics)

    send("on_train_begin")
    try:
        yield report
    finally:
        send("on_train_end")
