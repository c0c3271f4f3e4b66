"""`hybridlink import` turns a checkpoint of the paper's release into one that knows its prompt and tools."""

import argparse
from collections import Counter
from pathlib import Path

from hybridlink.errors import InputError
from hybridlink.utils.console import log

_PAPERS_DATA = "hf://datasets/togethercomputer/HybridAgent-HybridSFT-v1/train.jsonl"


def import_checkpoint(parser: argparse.ArgumentParser, argv: list[str]) -> None:
    """Convert a checkpoint of the paper's release, and store the system prompt and tools of its SFT data with it."""
    parser.add_argument("--model", required=True, help="folder or Hub id: togethercomputer/HybridAgent-8B-Agentic")
    parser.add_argument("--data", default=_PAPERS_DATA, help="the trajectories that it was trained on (%(default)s)")
    parser.add_argument("--out", type=Path, required=True, help="folder to write")
    parser.add_argument("--overwrite", action="store_true", help="replace an earlier import in --out")
    args = parser.parse_args(argv)

    from hybridlink.data.sources import Source
    from hybridlink.model.export import export_model
    from tools.settings import PythonSettings

    trajectories = Source(path=args.data).trajectories(PythonSettings())
    prompts = Counter(trajectory.system for trajectory in trajectories if trajectory.system)
    if not prompts:
        raise InputError(f"--data {args.data}: no row has a `system` prompt; use `hybridlink export --system-prompt`")
    ((prompt, rows),) = prompts.most_common(1)
    tools = sorted({call.tool for trajectory in trajectories for step in trajectory.rounds() for call in step.calls})
    log.info("Storing the system prompt of %d of %d rows, and the tools %s.", rows, len(trajectories), tools)
    export_model(args.model, args.out, system_prompt=prompt, tools=tools, overwrite=args.overwrite)
