"""`python -m benchmarks.sft_restart` measures the time and memory that a rank of HybridSFT needs to load its data.

Three fresh processes read one file of made-up trajectories. The baseline tokenises it all in memory, as a rank without
the cache would at every start. The first start fills the cache, and the restart maps it. Imports are in every figure.
"""

import argparse
import json
import os
import random
import resource
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from hybridlink.data.trajectories import gold_episode
from hybridlink.model.checkpoint import load_renderer, locate
from hybridlink.training.run_folder import RunFolder
from hybridlink.training.sft.config import SFTConfig
from hybridlink.training.sft.examples import plan_updates, prepare
from hybridlink.utils.files import write_json, write_jsonl

STARTS = ("baseline", "first_start", "restart")
_WORDS = ["the", "sum", "of", "each", "part", "is", "then", "so", "we", "add", "take", "number", "first", "value"]
_ROUNDS = 4


def trajectory(rng: random.Random, tokens: int) -> dict[str, object]:
    """Each word is one token in the usual vocabularies, and the tags take about 30 a round."""

    def words(share: float) -> str:
        return " ".join(rng.choices(_WORDS, k=max(1, int(share * (tokens / _ROUNDS - 30)))))

    def thinking() -> str:
        return f"<think>{words(0.25)}<latent> {words(0.35)}</latent> {words(0.1)}</think>"

    rounds = [
        {"assistant": f"{thinking()}<python>{words(0.1)}</python>", "tool_result": f"<result>{words(0.2)}</result>"}
        for _ in range(_ROUNDS - 1)
    ]
    return {"question": words(0.35), "rounds": [*rounds, {"assistant": f"{thinking()}<answer>\\boxed{{1}}</answer>"}]}


def start(kind: str, config: SFTConfig) -> int:
    """Do all that comes before the weights are loaded, and return the data's number of tokens."""
    if kind == "baseline":
        renderer, _ = load_renderer(locate(config.model, weights=False))
        rows = config.data[0].trajectories(config.python)
        episodes = [gold_episode(row, renderer, config.system_prompt, text_only=False) for row in rows]
        return sum(episode.length for episode in episodes)
    data = prepare(config)
    with RunFolder(config.output).claim("sft", config, overwrite=False, sandbox=None):
        updates = plan_updates(data.examples, config, "format_activation")
    assert [episode.length for episode in updates[-1]] == updates.lengths()[-1]
    return sum(data.examples[0].lengths)


def measure(kind: str, model: str, folder: Path) -> dict[str, float]:
    command = [sys.executable, "-m", __spec__.name, "--model", model, "--start", kind, "--out", str(folder)]
    began = time.perf_counter()
    output = subprocess.check_output(command, env=os.environ | {"HF_DATASETS_CACHE": str(folder / "cache")})
    return {"seconds": time.perf_counter() - began, **json.loads(output.splitlines()[-1])}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="only its tokenizer is used")
    parser.add_argument("--rows", type=int, default=54_000)
    parser.add_argument("--tokens", type=int, default=2_000, help="in a row, about")
    parser.add_argument("--out", type=Path, default=Path("runs/sft-restart"))
    parser.add_argument("--start", choices=STARTS, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.start:
        values = {"model": args.model, "data": str(args.out / "rows.jsonl"), "output": args.out / "run"}
        tokens = start(args.start, SFTConfig.model_validate(values | {"system_prompt": "Use Python."}))
        own, workers = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
        cpu = own.ru_utime + own.ru_stime + workers.ru_utime + workers.ru_stime
        print(json.dumps({"cpu_seconds": cpu, "peak_rss_gb": own.ru_maxrss * 1024 / 1e9, "tokens": tokens}))
        return
    args.out.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=args.out) as folder:
        rng = random.Random(0)
        write_jsonl(Path(folder, "rows.jsonl"), (trajectory(rng, args.tokens) for _ in range(args.rows)))
        results = {kind: measure(kind, args.model, Path(folder)) for kind in STARTS}
    write_json(args.out / "summary.json", {"rows": args.rows, "cores": len(os.sched_getaffinity(0)), **results})
    for kind, result in results.items():
        print(f"{kind:12}", *(f"{name} {value:,.2f}" for name, value in result.items()), sep="  ")


if __name__ == "__main__":
    main()
