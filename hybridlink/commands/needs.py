"""The Makefile runs this to print the optional packages that a training config needs and this environment lacks."""

import argparse
import importlib.util
import shutil
import sys

from hybridlink.config.flags import parse_training
from hybridlink.training.rl.config import RLConfig
from hybridlink.training.sft.config import SFTConfig
from hybridlink.training.sft.launch import add_launch_arguments
from hybridlink.training.tracking import TRACKERS
from hybridlink.utils.console import run_command


def packages(config: SFTConfig | RLConfig, has_gpus: bool) -> list[str]:
    wanted = [name for name in config.report_to if name in TRACKERS]
    several_learners = isinstance(config, RLConfig) and (config.learners or 1 + has_gpus) > 1
    if config.deepspeed or several_learners:
        wanted.append("deepspeed")
    if isinstance(config, RLConfig) and config.rollout.backend != "hf" and has_gpus:  # vLLM's wheel needs a GPU.
        wanted.append("vllm")
    if config.lora and config.lora.quantize:
        wanted.append("bitsandbytes")
    if config.plugins.mcp:
        wanted.append("mcp")
    return wanted


def _missing(parser: argparse.ArgumentParser, argv: list[str]) -> None:
    """The first argument is `sft` or `rl`, and the others are that command's."""
    add_launch_arguments(parser)
    args, config = (
        parse_training(SFTConfig, parser, argv[1:]) if argv[0] == "sft" else parse_training(RLConfig, parser, argv[1:])
    )
    wanted = [] if args.dry_run else packages(config, has_gpus=shutil.which("nvidia-smi") is not None)
    print(*(name for name in wanted if not importlib.util.find_spec(name)))


if __name__ == "__main__":
    run_command(_missing, "hybridlink.commands.needs", sys.argv[1:])
