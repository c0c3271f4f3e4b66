"""The `doctor` command reports on the environment, and tests a model."""

import argparse
import io
import logging
import os
import platform
import tempfile
from collections.abc import Iterator
from contextlib import redirect_stderr
from pathlib import Path

from hybridlink import __version__
from hybridlink.errors import InputError
from hybridlink.utils.console import log
from hybridlink.utils.installation import RECIPES, install_command, installed_version
from tools.base import ToolUnavailable
from tools.sandbox.python import PythonTool
from tools.settings import PythonSettings

_CORE = ("torch", "transformers", "trl", "peft", "ray")
# Each extra maps to the package that it brings, and to what that is for.
_EXTRAS = {
    "deepspeed": ("deepspeed", "sharded training"),
    "vllm": ("vllm", "the back ends vllm and vllm_native"),
    "qlora": ("bitsandbytes", "lora.quantize"),
    "server": ("uvicorn", "hybridlink serve"),
    "mcp": ("mcp", "tools of MCP servers"),
    "openenv": ("websockets", "OpenEnv servers"),
}


def doctor(parser: argparse.ArgumentParser, argv: list[str]) -> None:
    """Report versions, devices, sandboxes and optional parts, or what works on a model's architecture."""
    parser.add_argument("model", nargs="?", help="try a tiny copy of this folder or Hub id; its weights are not needed")
    if name := parser.parse_args(argv).model:
        return _examine(name)
    for name, state in (*_versions(), *_devices(), *_sandboxes(), *_extras()):
        print(f"{name:<14}{state}")


def _examine(name: str) -> None:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # The checks are exact, so they run in fp32 on the CPU.
    from hybridlink.model.checkpoint import locate
    from rollout.doctor.checks import examine

    source, failures, level = locate(name, weights=False), 0, log.level
    log.setLevel(logging.ERROR)
    try:
        with tempfile.TemporaryDirectory() as work, redirect_stderr(io.StringIO()):  # This hides the progress bars.
            for finding in examine(source, Path(work)):
                failures += not finding.passed
                print(f"{finding.check:<15}{'ok' if finding.passed else 'FAILED':<8}{finding.detail}", flush=True)
    finally:
        log.setLevel(level)
    if failures:
        raise InputError(f"{failures} check(s) failed on a tiny copy of {name}")


def _versions() -> Iterator[tuple[str, str]]:
    yield "hybridlink", __version__
    yield "recipes", str(RECIPES)
    yield "python", platform.python_version()
    yield from ((name, installed_version(name) or "missing; install HybridLink again") for name in _CORE)


def _devices() -> Iterator[tuple[str, str]]:
    import torch

    from hybridlink.model.devices import pick_dtype

    yield "cpu", f"{os.cpu_count()} core(s), of which torch uses {torch.get_num_threads()}"
    if not torch.cuda.is_available():
        yield "cuda", "no device is visible" if torch.version.cuda else "not in this build of torch"
        return
    for index in range(torch.cuda.device_count()):
        gpu, dtype = torch.cuda.get_device_properties(index), pick_dtype(torch.device("cuda", index))
        yield f"cuda:{index}", f"{gpu.name}, {gpu.total_memory / 2**30:.0f} GiB, {str(dtype).removeprefix('torch.')}"


def _sandboxes() -> Iterator[tuple[str, str]]:
    for name in ("bubblewrap", "monty"):
        try:
            PythonTool(PythonSettings.model_validate({"sandbox": name}))
            yield name, "runs code"
        except ToolUnavailable as error:
            yield name, " ".join(str(error).split())


def _extras() -> Iterator[tuple[str, str]]:
    for extra, (package, purpose) in _EXTRAS.items():
        state = installed_version(package) or f"not installed ({install_command(extra)})"
        yield extra, f"{state}: for {purpose}"
