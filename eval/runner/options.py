"""The options of `hybridlink eval` beyond those of generation."""

import argparse
from typing import Any, Self

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from eval.tasks.grading import CODE_SECONDS
from hybridlink.config.loader import load_config
from hybridlink.data.llm_judge import JudgeSettings
from rollout.options import BackendOptions, Generation, parse_with_generation

_HELP = {
    "samples": "episodes for each problem, for avg@k and pass@k (default: 1)",
    "backend": "hf, vllm or vllm_native (default: hf)",
    "vllm.tensor_parallel": "GPUs for each vLLM (default: 1)",
    "vllm.gpu_memory_utilization": "the share of a GPU that vLLM takes (default: 0.4)",
    "vllm.enforce_eager": "no CUDA graphs",
    "workers": "share the problems among this many Ray workers (default: none, this process)",
    "ray_address": "the cluster of the workers (default: RAY_ADDRESS, or a Ray of its own)",
    "retry_failed": "generate again the episodes in --out in which a tool broke",
    "code_timeout": f"processor seconds for a program's tests (default: {CODE_SECONDS:g})",
    "judge.url": "an OpenAI-compatible endpoint, up to /chat/completions, for the tasks that a model judges",
    "judge.model": "the judge's name there",
    "judge.key_env": "the variable that holds its key (default: JUDGE_API_KEY)",
    "judge.timeout": "seconds for a verdict (default: 60)",
    "judge.retries": "default: 3",
    "price": "of one device for an hour, for the estimate of cost",
}
_SWITCHES = ("retry_failed", "vllm.enforce_eager")


class _Running(BackendOptions):
    samples: PositiveInt = 1
    workers: PositiveInt | None = None
    ray_address: str | None = None
    retry_failed: bool = False
    code_timeout: PositiveFloat = CODE_SECONDS
    judge: JudgeSettings = JudgeSettings()
    price: NonNegativeFloat | None = None

    @model_validator(mode="after")
    def _nothing_ignored(self) -> Self:
        if self.ray_address and not self.workers:
            raise ValueError("--ray-address needs --workers")
        return self


class EvalOptions(_Running, Generation):
    @property
    def devices_per_worker(self) -> int:
        return self.vllm.tensor_parallel


def parse_options(parser: argparse.ArgumentParser, argv: list[str]) -> tuple[argparse.Namespace, EvalOptions]:
    for key, text in _HELP.items():
        switch: dict[str, Any] = {"nargs": "?", "const": "true"} if key in _SWITCHES else {}
        parser.add_argument(f"--{key.replace('_', '-')}", dest=key, metavar="X", help=text, **switch)
    args, generation = parse_with_generation(parser, argv)
    given = [f"--{key}={getattr(args, key)}" for key in _HELP if getattr(args, key) is not None]
    options = EvalOptions(**dict(generation), **dict(load_config(_Running, None, given)))
    if options.text_only:
        parser.error("use --method text in place of --text-only, so that the results are labelled as such")
    if options.samples > 1 and not options.temperature:
        parser.error("--samples needs a --temperature above 0, or all samples of a problem would be the same")
    return args, options
