"""A job joins a Ray cluster, or starts one for itself."""

import logging
import os
import signal
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import psutil
import ray
from ray.exceptions import GetTimeoutError, RayActorError, RayTaskError

from hybridlink.errors import InputError, RunStopped
from rollout.distributed.handles import ActorDied
from rollout.distributed.orphans import ended_with_this_process
from tools.base import ToolUnavailable


@contextmanager
def ray_session(address: str | None, lost: str) -> Iterator[int]:
    """Join the cluster that is named, or start a Ray for this job alone, and give its number of GPUs.

    `lost` is the message if an actor dies.
    """
    with ExitStack() as stack:
        if not ray.is_initialized():
            with _deaf_to_sigterm():
                started = _start(address or os.environ.get("RAY_ADDRESS"))
                # After a `kill -9`, Ray's agents would spend a minute on reporting to a head that is gone.
                stack.enter_context(ended_with_this_process(started))
                stack.callback(ray.shutdown)
        try:
            yield int(ray.cluster_resources().get("GPU", 0))
        except RayTaskError as error:
            if isinstance(error.cause, InputError | RunStopped | OSError | ToolUnavailable):
                raise error.cause from None
            if isinstance(error, RayActorError):
                raise RunStopped(lost) from None
            raise
        except (ActorDied, GetTimeoutError):
            raise RunStopped(lost) from None


def _start(address: str | None) -> list[int]:
    """Start or join Ray, and return the ids of the processes that this started."""
    others = {*psutil.Process().children(recursive=True)}
    try:
        ray.init(address or "local", logging_level=logging.ERROR, **({} if address else {"include_dashboard": False}))
    except Exception as error:  # A node that is too slow to start raises nothing narrower.
        if address:
            raise InputError(f"ray_address {address}: cannot join that cluster ({error})") from None
        raise RunStopped(f"Ray did not start ({error}); its logs are in {tempfile.gettempdir()}/ray") from None
    return [process.pid for process in {*psutil.Process().children(recursive=True)} - others]


@contextmanager
def _deaf_to_sigterm() -> Iterator[None]:
    """Processes started in here keep SIGTERM blocked. Slurm sends it to all, and a run needs Ray in order to save."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
