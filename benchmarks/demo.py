"""The end of `make demo`: one episode with its thoughts decoded, and the agent beside itself thinking in text."""

import argparse
from pathlib import Path

from hybridlink import Agent, evaluate
from hybridlink.episode import Thought
from hybridlink.utils.console import printable
from hybridlink.utils.results import markdown_table, result_rows
from rollout import Rules

BUDGET = 200
COLUMNS = ("accuracy (95% CI)", "text", "latent", "passes", "seconds")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="the RL run's folder, with the SFT run's in sft/")
    parser.add_argument("--max-samples", type=int, default=100)
    args = parser.parse_args()
    sft, final = args.run / "sft" / "final", args.run / "final"
    agents = {"text only": (sft, "text"), "after SFT": (sft, "hybrid"), "after RL": (final, "hybrid")}
    options = {"max_samples": args.max_samples, "budget": BUDGET, "engine": {"max_batch": 100}}
    results = [
        evaluate(model, "generated", method=method, out=args.run / "eval", **options)
        for model, method in agents.values()
    ]

    if right := [one for one in results[-1].episodes if one["score"] == 1 and one["latent_steps"]]:
        print(printable(decoded(final, right[0]["question"])), end="\n\n")
    else:
        print("No episode after RL is both right and latent.", end="\n\n")
    header, *rows = result_rows([result.summary for result in results])
    cells = [[row[header.index(column)] for column in COLUMNS] for row in [header, *rows]]
    print(markdown_table([[name, *row] for name, row in zip(["agent", *agents], cells, strict=True)]))


def decoded(model: Path, question: str) -> str:
    episode = Agent.from_pretrained(model).run(question, rules=Rules(budget=BUDGET))
    text = "".join(
        f"[{'|'.join(part.readings)}]{part.text}" if isinstance(part, Thought) else part.text
        for part in episode.segments[1:]
    )
    return f"{question}\n{text}\nIn brackets, each latent step as it is decoded."


if __name__ == "__main__":
    main()
