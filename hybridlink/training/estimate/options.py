"""These options describe the machine to `--dry-run`. This module imports no torch, so `--help` stays quick."""

import argparse

from hybridlink.errors import InputError
from hybridlink.utils.console import positive


def add_machine_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--gpus", type=positive, help="with --dry-run: plan for so many GPUs, over all nodes")
    parser.add_argument("--card", help="with --dry-run: plan for this GPU, such as h100 (default: this machine's)")


def check_machine_arguments(args: argparse.Namespace) -> None:
    if (args.gpus or args.card) and not args.dry_run:
        raise InputError("--gpus and --card only describe a machine to --dry-run; a real run takes the visible GPUs")
