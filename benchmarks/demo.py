"""`make demo` ends by showing one episode's merged thoughts, and by comparing the agent with thinking in text."""

import argparse
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import Any

from hybridlink import Agent, evaluate
from hybridlink.data.generator import generate
from hybridlink.data.sources import as_problem
from hybridlink.episode import Thought
from hybridlink.utils.console import printable
from hybridlink.utils.results import markdown_table, result_rows
from rollout import Rules

BUDGET = 200
TEST_SEED = 3  # No recipe was chosen on the problems of this seed.
TIMED = 5  # This many problems run one at a time and give the seconds. Drafts save the most time there.
METHODS = {"text": "text", "verified": "text with drafts", "hybrid": "merged thoughts with drafts"}
COLUMNS = ("accuracy (95% CI)", "passes", "KV", "seconds")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="the RL run's folder")
    parser.add_argument("--max-samples", type=int, default=150)
    args = parser.parse_args()
    final = args.run / "final"
    options: dict[str, Any] = {"budget": BUDGET, "timed": TIMED, "engine": {"max_batch": 150}}
    unseen = islice(generate("test", TEST_SEED), args.max_samples)
    options["data"] = [as_problem(solution).record() for solution in unseen]
    results = [evaluate(final, "math", method=method, out=args.run / "eval", **options) for method in METHODS]

    if right := [record for record in results[-1].episodes if record["score"] == 1 and record["latent_steps"]]:
        print(printable(with_chunks_shown(final, right[0]["question"])), end="\n\n")
    else:
        print("No episode after RL is both right and latent.", end="\n\n")
    header, *rows = result_rows([result.summary for result in results])
    table = [["thinking", *COLUMNS, "latent episodes"]]
    for name, row, result in zip(METHODS.values(), rows, results, strict=True):
        latent = fmean(record["latent_steps"] > 0 for record in result.episodes)
        table.append([name, *(row[header.index(column)] for column in COLUMNS), f"{latent:.0%}"])
    print(markdown_table(table))


def with_chunks_shown(model: Path, question: str) -> str:
    episode = Agent.from_pretrained(model).run(question, rules=Rules(budget=BUDGET))
    text = "".join(
        f"[{'|'.join(part.readings)}]{part.text}" if isinstance(part, Thought) else part.text
        for part in episode.segments[1:]
    )
    return f"{question}\n{text}\nThe brackets hold the thought. Each part of it was merged into one latent step."


if __name__ == "__main__":
    main()
