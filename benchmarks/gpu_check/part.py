"""The check has these parts, and `python -m benchmarks.gpu_check.part` is the process that runs one."""

import importlib
import json
import logging
import sys
from dataclasses import dataclass, field
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any

from benchmarks.gpu_check.scale import FULL, SMALL, Scale
from benchmarks.gpu_check.summary import write_summary
from hybridlink.config.backend import BackendName
from hybridlink.utils.console import log
from hybridlink.utils.files import read_json, write_json

ROOT = Path(__file__).parents[2]


@dataclass(frozen=True)
class Kind:
    entry: str  # This `module:function` takes a `Part`.
    needs: tuple[str, ...] = ()  # It needs these optional packages.
    rehearsed: bool = True  # With False, `--small` runs it only if it is named, since each start of vLLM takes long.


PARTS = {
    "models": Kind("preparation:prepare"),
    "hf": Kind("generation:hf"),
    "stock": Kind("generation:stock", ("vllm",)),
    "split": Kind("generation:split", ("vllm",)),
    "native": Kind("generation:native", ("vllm",)),
    "sft": Kind("training:sft"),
    "trl": Kind("trl_baseline:trl_baseline"),
    "rl": Kind("training:rl"),
    "sync": Kind("training:sync"),
    "drafts": Kind("lookahead:drafts"),
    "merged": Kind("lookahead:merged", ("vllm",)),
    "text": Kind("lookahead:text", ("vllm",), rehearsed=False),
    "ngram": Kind("lookahead:ngram", ("vllm",), rehearsed=False),
    "serve": Kind("serving:serve", ("vllm", "uvicorn"), rehearsed=False),
    "vllm_serve": Kind("serving:vllm_serve", ("vllm",), rehearsed=False),
    "grpo_text": Kind("training:grpo_text", ("vllm",), rehearsed=False),
    "grpo_merged": Kind("training:grpo_merged", ("vllm",), rehearsed=False),
    "trl_grpo": Kind("trl_baseline:trl_grpo", ("vllm",), rehearsed=False),
}


@dataclass
class Part:
    name: str
    out: Path
    small: bool
    backend: BackendName = "hf"  # The part `sync` uses this back end.
    compile: bool = False  # With False, each trainer keeps its default.
    result: dict[str, Any] = field(default_factory=lambda: {"status": "unfinished", "checks": {}})

    @property
    def scale(self) -> Scale:
        return SMALL if self.small else FULL

    @property
    def needs(self) -> tuple[str, ...]:
        return PARTS[self.name].needs + ("vllm",) * (self.name == "sync" and self.backend != "hf")

    @property
    def folder(self) -> Path:
        return self.out / self.scale.name

    @property
    def file(self) -> Path:
        return self.folder / f"{self.name}.json"

    def model(self, name: str) -> Path:
        return self.folder / "models" / name

    def result_of(self, name: str) -> dict[str, Any]:
        return read_json(self.folder / f"{name}.json")

    def record(self, **values: Any) -> None:
        """Write the results at once, so that what was measured outlasts a crash or a time limit."""
        self.result |= values
        write_json(self.file, self.result)
        write_summary(self.folder, PARTS, self.out / "summary.json")

    def check(self, name: str, passed: bool) -> None:
        self.record(checks=self.result["checks"] | {f"{self.name}_{name}": passed})


def _run(name: str, out: str, options: str) -> None:
    module, function = PARTS[name].entry.split(":")
    entry = getattr(importlib.import_module(f"benchmarks.gpu_check.{module}"), function)
    import torch

    if not sys.stdin.readline():  # The imports above ran during the part before, and this waits for its turn.
        return
    part = Part(name, Path(out), **json.loads(options))
    if not (part.small or torch.cuda.is_available()):
        sys.exit("torch finds no GPU. SMALL=1 runs the same code on a CPU.")
    part.record(device="cpu" if part.small else torch.cuda.get_device_name(), torch=torch.__version__)
    warnings = BufferingHandler(capacity=1000)
    warnings.setLevel(logging.WARNING)
    log.handlers += [warnings, logging.StreamHandler()]
    entry(part)
    if warnings.buffer:  # A fast path that gives way to a slow one says so in a warning.
        part.record(warnings=[record.getMessage() for record in warnings.buffer])
        part.check("no_fallback", False)
    part.record(status="done")


if __name__ == "__main__":
    _run(*sys.argv[1:])
