"""Trains the toy with SFT once, then with RL at each staleness, and compares steps an hour and the reward reached."""

import argparse
import sys
from pathlib import Path
from statistics import fmean
from typing import Any

import train_rl
import train_sft
from benchmarks.async_rl.toy import slow_retriever, write_toy
from hybridlink.training.rl.config import RLConfig
from hybridlink.training.run_folder import RunFolder
from hybridlink.training.sft.config import SFTConfig
from hybridlink.utils.console import positive, run_command
from hybridlink.utils.files import write_json

_SFT = {
    "system_prompt": "",
    "span": {"min_steps": 1, "max_steps": 4},
    "batch_size": 12,
    "micro_batch_size": 12,
    "save_every": 1000,
    "stages": {
        "format_activation": {"epochs": 1, "lr": 3e-3},
        "hybridlink_activation": {"epochs": 1, "lr": 1e-2, "limit": 400},
        "self_conditioned": {"epochs": 1, "lr": 3e-4, "link_lr": 1e-3, "limit": 200},
    },
}
_RL = {"prompts_per_step": 16, "group_size": 4, "minibatches": 1, "lr": 1e-4, "learners": 1, "save_every": 1000}
_RULES = {"budget": 240, "count_tool_tokens": False, "max_context": 256, "max_tool_calls": 1}
_ENGINE = {"max_batch": 256, "tool_threads": 256}  # so that no episode waits for a place


def measure(out: Path, staleness: int, steps: int, seed: int, url: str) -> dict[str, Any]:
    """On-policy, learner and worker take turns on all cores. Otherwise each has half of them."""
    run = RunFolder(out / f"staleness-{staleness}")
    values = {"model": str(out / "sft" / "final"), "data": str(out / "train.jsonl"), "output": run.path, "seed": seed}
    values |= {"steps": steps, "rules": _RULES, "search": {"backend": "search_r1", "url": url}}
    rollout = {"max_staleness": staleness, "workers": 1, "engine": _ENGINE}
    train_rl.train(RLConfig.model_validate(values | _RL | {"rollout": rollout}), overwrite=True)
    rows = run.read("metrics.jsonl")
    passes = [sample["forward_passes"] for sample in run.read("samples.jsonl") if sample["end_reason"] == "eos"]
    return {
        "max_staleness": staleness,
        "steps_per_hour": 3600 / fmean(row["seconds"] for row in rows),
        "first_reward": rows[0]["reward"],
        "last_reward": fmean(row["reward"] for row in rows[-max(1, steps // 5) :]),
        "forward_passes": [min(passes), max(passes)],
        **{key: fmean(row[key] for row in rows) for key in ("staleness", "wait_seconds", "update_seconds")},
    }


def table(results: list[dict[str, Any]]) -> str:
    lines = ["| max_staleness | steps an hour | ratio | first reward | last reward | waiting | passes |"]
    lines.append("|---" * 7 + "|")
    lines += [
        "| {max_staleness} | {steps_per_hour:,.0f} | {ratio:.2f} | {first_reward:.2f} | {last_reward:.2f} "
        "| {wait_seconds:.1f} s | {forward_passes[0]}-{forward_passes[1]} |".format(**result)
        for result in results
    ]
    return "\n".join(lines)


def compare(parser: argparse.ArgumentParser, argv: list[str]) -> None:
    """Time asynchronous RL beside synchronous RL. The last reward is the mean over the last fifth of the steps."""
    parser.add_argument("out", type=Path)
    parser.add_argument("--staleness", type=positive, default=2, help="rollout.max_staleness of the asynchronous run")
    parser.add_argument("--steps", type=positive, default=40, help="of each run")
    parser.add_argument("--seed", type=int, default=0, help="of both RL runs")
    args = parser.parse_args(argv)
    out = args.out
    if not (out / "sft" / "final").exists():
        write_toy(out)
        values = {"model": str(out / "base"), "data": str(out / "train.jsonl"), "output": out / "sft"}
        train_sft.train(SFTConfig.model_validate(values | _SFT))
    with slow_retriever() as url:
        results = [measure(out, staleness, args.steps, args.seed, url) for staleness in (0, args.staleness)]
    for result in results:
        result["ratio"] = result["steps_per_hour"] / results[0]["steps_per_hour"]
    write_json(out / "summary.json", {"steps": args.steps, "seed": args.seed, "runs": results})
    print(table(results))


if __name__ == "__main__":
    run_command(compare, "benchmarks.async_rl", sys.argv[1:])
