"""`python -m benchmarks.host_step` measures the host's work in one decode step of `hf`, which a GPU has to hide.

The engine takes a GPU's path on a tiny model. A first run records what each `DecodeStep` returns, and later runs get
those outputs back at no cost, as from a CUDA graph. The figure is the thread's processor time from step to step.
"""

import argparse
import itertools
import sys
import time
from contextlib import suppress
from statistics import fmean, median
from typing import Any
from unittest import mock

import torch

from benchmarks.gpu_check.lookahead import prompts
from benchmarks.gpu_check.models import make_cycle_model
from benchmarks.gpu_check.scale import SMALL, Workload
from hybridlink.config.generation import EngineSettings, Rules, Sampling
from hybridlink.episode import Prompt
from hybridlink.utils.console import positive, run_command
from rollout.engine.graphs import DecodeStep
from rollout.engine.sequence import Request
from rollout.episode import generate
from rollout.loading import make_engine

_WARM_UP = 8  # The first steps admit the sequences and check their graphs against an eager pass, so they always run.


class _Enough(Exception):
    """This ends a run before its batch shrinks."""


def host_step(parser: argparse.ArgumentParser, argv: list[str]) -> None:
    """Print the host's milliseconds a step, for text and for merged thoughts, after prompts of 512 tokens."""
    parser.add_argument("--sequences", type=positive, default=64)
    parser.add_argument("--steps", type=positive, default=128)
    parser.add_argument("--repeats", type=positive, default=7, help="each step's best time counts")
    args = parser.parse_args(argv)
    torch.set_num_threads(1)
    for name, merges in {"text": False, "merged thoughts": True}.items():
        workload, recorded = Workload(args.sequences, 480, (32, 32), args.steps), list[Any]()
        _, *replays = (_step_seconds(workload, merges, recorded) for _ in range(1 + args.repeats))
        best = [min(times) for times in zip(*replays, strict=True)]  # Every replay does the same work in a step.
        print(f"{name}: mean {1000 * fmean(best):.2f} ms, median {1000 * median(best):.2f} ms")


def _step_seconds(workload: Workload, merges: bool, recorded: list[Any]) -> list[float]:
    """Generate, and return each step's time. A step whose outputs `recorded` lacks is computed and added to it."""
    shape, compute, starts = SMALL.training, DecodeStep.__call__, list[float]()
    model = make_cycle_model(shape, torch.device("cpu"), torch.float32)
    engine = make_engine(model, EngineSettings(max_batch=workload.sequences, compile=False))
    hf: Any = engine.core.hf
    hf.use_graphs()

    def replay(*arguments: Any) -> Any:
        starts.append(time.thread_time())
        if (step := len(starts) - 1 - _WARM_UP) < 0:
            return compute(*arguments)
        if step == workload.passes:
            raise _Enough
        if step == len(recorded):
            recorded.append(compute(*arguments))
        return recorded[step]

    rules, opening = Rules(text_only=not merges), [shape.id_of("<think>")] * merges
    batch = [Prompt(ids + opening, "", opens_think=merges) for ids in prompts(workload, shape, 0)]
    with mock.patch.object(DecodeStep, "__call__", replay), suppress(_Enough):
        generate(engine, (Request(prompt, rules, Sampling(temperature=1), seed) for seed, prompt in enumerate(batch)))
    return [end - start for start, end in itertools.pairwise(starts[_WARM_UP:])]


if __name__ == "__main__":
    run_command(host_step, "benchmarks.host_step", sys.argv[1:])
