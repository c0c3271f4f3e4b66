"""`make latent-rl` starts from a half-trained toy, and from problems without their traces.

The toy's thoughts go from chance to nearly always right within a few hundred updates, at a point that differs from seed
to seed and from machine to machine. So no number of epochs gives a half-trained one, and SFT goes on in short bouts.
"""

import argparse
import json
import shutil
import sys
from pathlib import Path

from hybridlink.config.loader import load_config
from hybridlink.errors import RunStopped
from hybridlink.training.run_folder import RunFolder
from hybridlink.training.sft.config import SFTConfig
from hybridlink.utils.console import log, run_command
from hybridlink.utils.files import new_folder, write_jsonl
from train_sft import train

RECIPE = Path("benchmarks/latent_rl/sft-bout.yaml")
BOUT_ROWS = 1000
EPOCHS = 2  # The bouts pass over the data at most this often.
HALF_TRAINED = 0.5  # The toy is half trained at this validation accuracy.


def half_train(parser: argparse.ArgumentParser, argv: list[str]) -> None:
    """Train FOLDER/sft on until it gets half of the validation problems right, and save it as FOLDER/start/final."""
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seed", default="0")
    args = parser.parse_args(argv)
    data = args.folder / "data"
    rows = [json.loads(line) for line in (data / "train.jsonl").read_bytes().splitlines()]
    write_jsonl(data / "problems.jsonl", ({"question": row["question"], "answer": row["answer"]} for row in rows))

    run = RunFolder(args.folder / "sft")
    bouts = enumerate([*range(0, len(rows), BOUT_ROWS)] * EPOCHS, 1)
    while (accuracy := _accuracy(run)) < HALF_TRAINED:
        number, first = next(bouts, (0, 0))
        if not number:
            raise RunStopped(f"the toy is at {accuracy:.0%} after {EPOCHS} epochs of bouts; try another SEED")
        write_jsonl(data / f"bout-{number}.jsonl", rows[first : first + BOUT_ROWS])
        options = {
            "seed": args.seed,
            "model": run.final,
            "output": args.folder / "bouts" / str(number),
            "data": data / f"bout-{number}.jsonl",
            "validation.data": data / "validation.jsonl",
        }
        config = load_config(SFTConfig, RECIPE, [f"--{key}={value}" for key, value in options.items()])
        train(config)
        run = RunFolder(config.output)
    with new_folder(args.folder / "start" / "final") as start:
        shutil.copytree(run.final, start, dirs_exist_ok=True)
    log.info("The start is %s, with %.1f%% on the validation problems.", run.final, 100 * accuracy)


def _accuracy(run: RunFolder) -> float:
    return [row["eval_accuracy"] for row in run.read("metrics.jsonl") if "eval_accuracy" in row][-1]


if __name__ == "__main__":
    run_command(half_train, "benchmarks.latent_rl", sys.argv[1:])
