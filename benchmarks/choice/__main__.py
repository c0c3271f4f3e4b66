"""`make choice` tests whether RL learns when to think latently, when in text, and when to use a tool.

Every trace has three parts, and so every latent span three steps.
- short: a chain of three operations. A thought can do one operation.
- long: a chain of nine, written in threes. A thought would have to do three, which is more than the model can.
- product: of two three-digit numbers, which only the tool gets right.
"""

import argparse
import json
import random
import sys
from collections import defaultdict
from pathlib import Path
from statistics import fmean
from typing import Any

from benchmarks.chains.data import MODULUS, Row, chain, thinking, write_splits
from hybridlink.data.trajectories import Round
from hybridlink.utils.console import run_command
from tools.sandbox.python import PythonTool
from tools.settings import PythonSettings

CHEAPEST = {"short": "latent", "long": "text", "product": "tool"}  # These are the strategies that are meant to work.
STRATEGIES = ("latent", "text", "tool")


def draw(rng: random.Random, python: PythonTool) -> Row:
    """Return a problem of a random kind, solved in a random way. Each trace is right, even if it cannot be learnt."""
    kind, strategy = rng.choice([*CHEAPEST]), rng.choice(STRATEGIES)
    if kind == "product":
        left, right = rng.randint(100, 999), rng.randint(100, 999)
        question = code = f"{left}*{right}"
        answer = str(left * right)
        trace = f"{left * (right // 100)};{left * (right // 10)};{answer};"
    else:
        size = 1 if kind == "short" else 3
        question, steps, answer = chain(rng, 3 * size)
        question = " ".join([question[:7], *(question[start : start + 6] for start in range(7, len(question), 6))])
        parts = ["".join(steps[start : start + size]) for start in range(0, len(steps), size)]
        trace = "".join(part.replace(";", "|", size - 1) for part in parts)
        code = "(" * len(steps) + question[0] + "".join(f"{step[1:3]})" for step in steps) + f"%{MODULUS}"
    row = thinking(question, "" if strategy == "tool" else trace, answer, latent=strategy == "latent")
    if strategy == "tool":
        call = Round(assistant=f"<think></think><python>{code}</python>", tool_result=python(code).text)
        row["rounds"] = [call.model_dump(), {"assistant": f"<answer>\\boxed{{{answer}}}</answer>"}]
    return {"id": f"{kind} {question}", **row}


def strategy_of(record: dict[str, Any]) -> str:
    return "tool" if record["tool_calls"] else "latent" if record["latent_steps"] else "text"


def table(episodes: Path) -> str:
    """For each model and kind of problem, count how often each strategy was taken and how often it was right."""
    groups = defaultdict(list)
    for record in map(json.loads, episodes.read_text().splitlines()):
        groups[record["model"], record["id"].split()[0]].append(record)
    lines = ["| model | kind | n | " + " | ".join(STRATEGIES) + " | accuracy | passes |", "|---" * 8 + "|"]
    for model in dict.fromkeys(model for model, _ in groups):
        for kind in CHEAPEST:
            records, cells = groups[model, kind], []
            for strategy in STRATEGIES:
                scores = [record["score"] for record in records if strategy_of(record) == strategy]
                cells.append(f"{len(scores) / len(records):.0%} ({fmean(scores):.0%} right)" if scores else "0%")
            cells.append(f"{fmean(record['score'] for record in records):.1%}")
            cells.append(f"{fmean(record['forward_passes'] for record in records):.1f}")
            lines.append(f"| {model} | {kind} | {len(records)} | {' | '.join(cells)} |")
    return "\n".join(lines)


def choice(parser: argparse.ArgumentParser, argv: list[str]) -> None:
    """Write the problems into a folder, or tabulate an evaluation's episodes."""
    parser.add_argument("action", choices=["data", "table"])
    parser.add_argument("path", type=Path)
    args = parser.parse_args(argv)
    if args.action == "data":
        python = PythonTool(PythonSettings(sandbox="monty"))  # Monty starts far faster than CPython.
        write_splits(args.path, lambda rng: draw(rng, python))
    else:
        print(table(args.path))


if __name__ == "__main__":
    run_command(choice, "benchmarks.choice", sys.argv[1:])
