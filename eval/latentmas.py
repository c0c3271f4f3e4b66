"""`hybridlink eval` takes the flags of the original LatentMAS, and prints the same last line."""

import argparse
from collections.abc import Sequence

from hybridlink.utils.results import Record

_RENAMED = {
    "--model-name": "--model",
    "--prompt": "--team",
    "--max-new-tokens": "--budget",
    "--generate-bs": "--engine.max-batch",
    "--text-mas-context-length": "--notes-chars",
    "--max-samples": "--max-samples",
}
_FOR_VLLM = {
    "--tensor-parallel-size": "--vllm.tensor-parallel",
    "--gpu-memory-utilization": "--vllm.gpu-memory-utilization",
}
_DEFAULTS = ["--seed=42", "--temperature=0.6", "--top-p=0.95", "--step-rule=original", "--log"]


def translate(parser: argparse.ArgumentParser, argv: list[str]) -> tuple[list[str], bool]:
    """Return our arguments, and whether the command is the original's. `--model_name` brings its defaults too."""
    theirs = type(parser)(prog=parser.prog, add_help=False, allow_abbrev=False)
    for flag in (*_RENAMED, *_FOR_VLLM, "--device2"):
        theirs.add_argument(flag, dest=flag)
    # The prefix cache is always on, and the latent steps always run on an HF copy, beside vLLM on its GPU.
    for flag in ("--use-vllm", "--enable-prefix-caching", "--use-second-HF-model"):
        theirs.add_argument(flag, dest=flag, action="store_true")
    found, rest = theirs.parse_known_args(argv)
    given = vars(found)
    names = _RENAMED | (_FOR_VLLM if given["--use-vllm"] else {})
    ours = [f"{names[flag]}={given[flag]}" for flag in names if given[flag] not in (None, "-1")]  # -1 means no limit.
    original = given["--model-name"] is not None
    if original and not any(word.partition("=")[0] == "--task" for word in rest):
        ours.append("--task=gsm8k")
    return [*_DEFAULTS * original, *["--backend=vllm"] * given["--use-vllm"], *ours, *rest], original


def summary_line(result: Record, episodes: Sequence[Record], split: str | None, seed: int) -> Record:
    """The line has the original's keys, and then our counts. Its times leave out loading and scoring."""
    line = {"method": result["method"], "model": result["model"], "split": split or "test", "seed": seed}
    line |= {"max_samples": result["n"], "accuracy": result["accuracy"]}
    line |= {"correct": sum(episode["score"] == 1 for episode in episodes), "total_time_sec": result["seconds"]}
    line["time_per_sample_sec"] = round(result["seconds"] / len(episodes), 4)
    counts = ("text_tokens", "latent_steps", "forward_passes", "kv_positions", "tool_calls", "truncated", "unparsed")
    return line | {key: result[key] for key in ("task", "ci95", *counts)}
