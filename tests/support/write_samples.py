"""`python -m tests.support.write_samples tests/samples/vN` writes a small sample of each stored format.

The samples of a released version are never written again: test_stored_formats.py holds later releases to them.
"""

import json
import os
import shutil
import signal
import sys
from pathlib import Path

from tests.support.tiny import EIGHT, hybridlink, kill_when, make_base, write_rows

SMALL = ["--python.sandbox", "monty", "--save-every", "2", "--keep-last", "2"]
SFT = ["sft", "--model", "base", "--data", "trajectories.jsonl", "--nproc", "1", "--system-prompt", "Be brief.", *SMALL]
SFT += ["--tokens-per-thought", "2", "--batch-size", "8", "--micro-batch-size", "8", "--span.min-steps", "1"]
STOPPED_SFT = [*SFT, "--output", "stopped-sft", "--stages.format_activation.epochs", "12"]
STOPPED_RL = ["rl", "--model", "run/final", "--data", "trajectories.jsonl", "--output", "stopped-rl", *SMALL]
STOPPED_RL += ["--steps", "6", "--prompts-per-step", "2", "--minibatches", "1", "--rules.budget", "70"]
TASK = ["--model", "run/final", "--task", "math", "--data", "trajectories.jsonl", "--budget", "70"]
TASK += ["--python.sandbox", "monty"]
EVAL = ["eval", *TASK, "--out", "run/eval"]
SEARCH = ["tool", "search", "river", "--corpus", "corpus.jsonl", "--index-dir", "index"]


def main(folder):
    folder.mkdir(parents=True)
    os.chdir(folder)
    make_base(Path("base"), hidden_size=16, intermediate_size=32, num_hidden_layers=1)
    write_rows(Path("trajectories.jsonl"), [{"format_version": 1, **row} for row in EIGHT])
    write_rows(Path("corpus.jsonl"), [{"title": "Nile", "text": "A river."}, {"title": "Etna", "text": "A volcano."}])
    stages = {name: {"epochs": 200, "lr": 0.02} for name in ("format_activation", "hybridlink_activation")}
    hybridlink(*SFT, "--output", "run", "--stages", json.dumps(stages), "--save-every", "1000")
    kill_when(Path("stopped-sft/checkpoints/format_activation-2"), *STOPPED_SFT, how=signal.SIGTERM)
    kill_when(Path("stopped-rl/checkpoints/step-2"), *STOPPED_RL, how=signal.SIGTERM)
    hybridlink(*EVAL, "--max-samples", "4")
    hybridlink("audit", *TASK, "--out", "run/eval")
    hybridlink(*SEARCH)
    for spare in [
        "run/stages",
        *(old for run in Path().glob("stopped-*") for old in sorted(run.glob("checkpoints/*"))[:-1]),
    ]:
        shutil.rmtree(spare)


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
