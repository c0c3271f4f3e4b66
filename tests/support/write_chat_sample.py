"""`python -m tests.support.write_chat_sample FOLDER` writes chat trajectories and a checkpoint that knows them."""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

from tests.support.chat import log
from tests.support.tiny import hybridlink, make_base, write_rows

STAGES = {
    "format_activation": {"epochs": 300, "lr": 1e-2},
    "hybridlink_activation": {"epochs": 200, "lr": 1e-2},
    "self_conditioned": {"epochs": 40, "lr": 5e-4, "link_lr": 1e-3},
}


def main(folder):
    folder.mkdir(parents=True)
    with tempfile.TemporaryDirectory() as work:
        os.chdir(work)
        make_base(Path("base"), max_position_embeddings=1024, initializer_range=0.05)
        hybridlink("data", "convert", write_rows(Path("logs.jsonl"), [log(1), log(5)]), "--out", "trajectories.jsonl")
        settings = ["--batch-size", 2, "--micro-batch-size", 2, "--span.min-steps", 1, "--save-every", 1000]
        settings += ["--stages", json.dumps(STAGES), "--nproc", 1]
        hybridlink("sft", "--model", "base", "--data", "trajectories.jsonl", "--output", "run", *settings)
        shutil.copy("trajectories.jsonl", folder)
        shutil.copytree("run/final", folder / "final")


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
