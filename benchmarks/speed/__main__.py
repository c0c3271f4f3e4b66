"""`python -m benchmarks.speed` runs each workload in a process of its own, so that none inherits another's memory."""

import argparse
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import torch

from benchmarks.speed import interfaces
from benchmarks.speed.measuring import Side, compare, limits
from benchmarks.speed.summary import summarise
from benchmarks.speed.workloads import WORKLOADS, Size
from hybridlink.errors import RunStopped
from hybridlink.model.checkpoint import load_model, locate, save_model
from hybridlink.model.devices import pick_device, pick_dtype
from hybridlink.model.weights import weights_to_save
from hybridlink.utils.console import log, run_command
from hybridlink.utils.files import partial_name, publish, read_json, write_json

_SMALL = Size(rows=4, new_tokens=8, prompts=1, samples=2, updates=1)
_NAMES = (*WORKLOADS, "interfaces")  # The last runs only if it is named.


def speed(parser: argparse.ArgumentParser, argv: list[str]) -> None:
    """Time our engines beside their baselines. Workloads that OUT already holds are kept, unless they are named."""
    parser.add_argument("workloads", nargs="*", help=f"of {', '.join(_NAMES)} (default: all but the last)")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--out", type=Path, default=Path("runs/bench"))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--small", action="store_true", help="tiny jobs, to check that the benchmark runs")
    parser.add_argument("--here", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args(argv)
    if unknown := {*args.workloads} - {*_NAMES}:
        parser.error(f"no such workload: {', '.join(sorted(unknown))}")
    if args.repeats < 1:
        parser.error("--repeats must be at least 1")
    if args.here:
        return _run(args.workloads[0], args)

    _save_with_link(args.model, args.out / "model")
    files = {name: args.out / f"{name}.json" for name in _NAMES}
    for name in args.workloads or [name for name in WORKLOADS if not files[name].exists()]:
        log.info(name)
        flags = [name, "--here", f"--model={args.model}", f"--out={args.out}", f"--repeats={args.repeats}"]
        flags += ["--small"] * args.small
        if subprocess.run([sys.executable, "-m", "benchmarks.speed", *flags]).returncode:
            raise RunStopped(f"the workload {name} failed; the same command goes on from there")
    summary = summarise({name: read_json(file) for name, file in files.items() if file.exists()})
    write_json(args.out / "summary.json", summary)
    for name, ratio in summary["spreads"].items():
        print(f"{name:36}{ratio['median']:6.2f}  ({ratio['low']:.2f} to {ratio['high']:.2f})")


def _run(name: str, args: argparse.Namespace) -> None:
    device, folder = pick_device(), args.out / "model"
    machine = {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
        "threads": torch.get_num_threads(),
        "dtype": str(pick_dtype(device)),
        **limits(device, pick_dtype(device)),
    }
    size = _SMALL if args.small else Size()
    if name == "interfaces":  # Replies end by themselves here, so rounding may change the work a little.
        sides: dict[str, Side] = {}
        for pair in interfaces.comparisons(locate(args.model), size.new_tokens // 2):
            sides |= compare(pair, args.repeats, same_work=False)
    else:
        sides = compare(WORKLOADS[name](folder, size), args.repeats, same_work=name != "scaling")
    result = {"machine": machine, "size": asdict(size), "sides": {key: asdict(side) for key, side in sides.items()}}
    write_json(args.out / f"{name}.json", result)


def _save_with_link(name: str, folder: Path) -> None:
    """An untrained link takes as long as a trained one."""
    if not folder.exists():
        model = load_model(name, "cpu", new_link=True)
        partial_name(folder).mkdir(parents=True, exist_ok=True)
        save_model(model, weights_to_save(model, torch.float32), partial_name(folder))
        publish(partial_name(folder), folder)


if __name__ == "__main__":
    run_command(speed, "benchmarks.speed", sys.argv[1:])
