"""`python -m benchmarks.gpu_check` gives each part a process of its own, and with it the whole GPU."""

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import get_args

import psutil

from benchmarks import vllm_cpu
from benchmarks.gpu_check.part import PARTS, ROOT, Part
from benchmarks.gpu_check.summary import report
from hybridlink.config.backend import BackendName
from hybridlink.errors import RunStopped
from hybridlink.utils.console import log, positive, run_command
from hybridlink.utils.files import locked, read_json
from hybridlink.utils.installation import installed_version


def gpu_check(parser: argparse.ArgumentParser, argv: list[str]) -> None:
    """Check and time the back ends and both trainers on one GPU. Parts that are not named keep their last results."""
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)} (default: all)")
    parser.add_argument("--small", action="store_true", help="the same code on a CPU, with tiny models")
    parser.add_argument("--out", type=Path, default=Path("runs/gpu-check"))
    parser.add_argument("--backend", choices=get_args(BackendName), help="of `sync` (default: vllm_native)")
    parser.add_argument("--compile", action="store_true", help="use torch.compile in TRL too, and on a CPU")
    parser.add_argument("--timeout", type=positive, default=900, help="seconds, after which a part is stopped")
    args = parser.parse_intermixed_args(argv)
    if unknown := {*args.parts} - {*PARTS}:
        parser.error(f"no such part: {', '.join(sorted(unknown))}")
    backend = args.backend or _sync_backend(args.small)
    parts = {name: Part(name, args.out.absolute(), args.small, backend, args.compile) for name in PARTS}
    models = parts["models"]
    prepared = models.file.exists() and read_json(models.file)["status"] == "done" and models.model("cycle").exists()
    names = args.parts or [name for name, kind in PARTS.items() if kind.rehearsed or not args.small]
    chosen = [part for name, part in parts.items() if name in names or (part is models and not prepared)]

    with locked(models.folder, "checking"):
        for part in chosen:  # An earlier success must not outlast a run that is cut short.
            missing = _missing(part)
            part.record(**({"status": "not installed", "error": f"it needs {missing}"} if missing else {}))
        _run_in_turn([part for part in chosen if not _missing(part)], args.timeout)
    summary = read_json(args.out / "summary.json")
    print(report(summary), f"\nAll figures are in {args.out / 'summary.json'}", sep="\n")
    failed = [name for name, passed in summary["checks"].items() if not passed]
    failed += [f"{name} (not installed)" for name in args.parts if _missing(parts[name])]
    if failed:
        raise RunStopped(f"these checks did not pass: {', '.join(failed)}")


def _sync_backend(small: bool) -> BackendName:
    if _lacking(["vllm"], small):
        log.warning("Without vLLM, `sync` uses the back end hf.")
        return "hf"
    return "vllm_native"


def _lacking(packages: Collection[str], small: bool) -> str:
    missing = [name for name in packages if not installed_version(name)]
    if "vllm" in packages and not missing and small != vllm_cpu.INSTALLED:
        missing.append(f"vLLM's build for a {'CPU' if small else 'GPU'}")
    return ", ".join(missing)


def _missing(part: Part) -> str:
    return _lacking(part.needs, part.small)


def _run_in_turn(parts: list[Part], timeout: int) -> None:
    """Imports can take a minute, so each process starts one part early and waits. It leaves the GPU alone till then."""
    processes = [_start(part) for part in parts[:1]]
    try:
        for index, part in enumerate(parts):
            processes += map(_start, parts[index + 1 : index + 2])
            log.info("%s: running; see %s", part.name, _log(part))
            _finish(part, processes[index], timeout)
            if part.name == "models" and part.result["status"] != "done":
                raise RunStopped(f"the models, which all parts need, could not be made: {part.result['error']}")
    finally:
        for process in processes:
            _end(process)


def _start(part: Part) -> subprocess.Popen:
    options = json.dumps({"small": part.small, "backend": part.backend, "compile": part.compile})
    command = [sys.executable, "-u", "-m", "benchmarks.gpu_check.part", part.name, str(part.out), options]
    with _log(part).open("w") as file:
        return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=file, stderr=file, env=_environment(part))


def _finish(part: Part, process: subprocess.Popen, timeout: int) -> None:
    started, error = time.monotonic(), None
    try:
        process.communicate(b"start\n", timeout)
    except subprocess.TimeoutExpired:
        _end(process)
        error = f"stopped after {timeout} s (--timeout)"
    part.result = read_json(part.file)
    if process.returncode or part.result["status"] != "done":
        last_line = _log(part).read_bytes().strip().rpartition(b"\n")[2]
        part.record(status="failed", error=error or f"exit status {process.returncode}, after {last_line[-300:]!r}")
    part.record(seconds=round(time.monotonic() - started))
    log.info("%s: %s after %d s", part.name, part.result["status"], part.result["seconds"])


def _end(process: subprocess.Popen) -> None:
    """End the process with its trainer, server or Ray, which would keep the GPU from the next part."""
    if process.poll() is None:
        for member in [*psutil.Process(process.pid).children(recursive=True), process]:
            with suppress(psutil.NoSuchProcess):
                member.kill()
        process.wait()


def _log(part: Part) -> Path:
    return part.file.with_suffix(".log")


def _environment(part: Part) -> dict[str, str]:
    """This sets nothing that our code needs in a real run on a GPU, or the check would hide that."""
    defaults = {"VLLM_NO_USAGE_STATS": "1", "RAY_USAGE_STATS_ENABLED": "0"}
    defaults["VLLM_USE_FLASHINFER_SAMPLER"] = "0"  # Stock vLLM would need nvcc for it, and no part uses top-k or top-p.
    defaults |= {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo", "VLLM_HOST_IP": "127.0.0.1"}
    defaults |= {"OMP_NUM_THREADS": "1"} if part.small else {}
    environment = defaults | {key: value for key, value in os.environ.items() if key != "RAY_ADDRESS"}
    environment |= vllm_cpu.ENVIRONMENT if part.small and "vllm" in part.needs else {}
    return environment | {
        "CUDA_VISIBLE_DEVICES": "" if part.small else os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0],
        "HF_HUB_OFFLINE": "1",
        "HF_DATASETS_CACHE": str(part.folder / part.name / "cache"),
        "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), environment.get("PYTHONPATH")])),  # Ray needs it.
    }


if __name__ == "__main__":
    run_command(gpu_check, "benchmarks.gpu_check", sys.argv[1:])
