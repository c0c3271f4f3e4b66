"""This writes the data of the agent that may not search, and measures how much evidence the searches find."""

import argparse
import sys
from pathlib import Path
from statistics import fmean

from hybridlink.data.io.readers import read_rows
from hybridlink.data.problems import parse_problem
from hybridlink.utils.console import run_command
from hybridlink.utils.files import write_jsonl


def closed_book(trajectories: Path) -> None:
    """Write the same questions and answers, with nothing in between."""
    rows = (row.values for row in read_rows(trajectories))
    direct = (row | {"rounds": [{"assistant": "<think></think>" + row["rounds"][-1]["assistant"]}]} for row in rows)
    write_jsonl(trajectories.with_suffix(".closed-book.jsonl"), direct)


def recall(questions: Path, episodes: Path) -> None:
    """Measure the share of supporting pages among the results of an episode's first search, and of all its searches."""
    supporting = {
        parse_problem(row, index).id: set(row.values["supporting_facts"]["title"])
        for index, row in enumerate(read_rows(questions))
    }
    found: dict[str, list[tuple[float, float]]] = {}
    for record in (row.values for row in read_rows(episodes)):
        results = [part.partition("</result>")[0] for part in record["output"].split("<result>")[1:]]
        titles = supporting[record["id"]]
        first, every = (fmean(f": [{title}]" in "".join(seen) for title in titles) for seen in (results[:1], results))
        found.setdefault(record["model"], []).append((first, every))
    for model, shares in found.items():
        first, every = map(fmean, zip(*shares, strict=True))
        print(f"{model}: recall {first:.1%} after the first search, {every:.1%} after all")


def hotpotqa(parser: argparse.ArgumentParser, argv: list[str]) -> None:
    """Run `closed-book TRAJECTORIES` or `recall QUESTIONS EPISODES`."""
    parser.add_argument("action", choices=["closed-book", "recall"])
    parser.add_argument("files", nargs="+", type=Path)
    args = parser.parse_args(argv)
    if len(args.files) != (2 if args.action == "recall" else 1):
        parser.error("wrong number of files")
    if args.action == "recall":
        recall(*args.files)
    else:
        closed_book(*args.files)


if __name__ == "__main__":
    run_command(hotpotqa, "benchmarks.hotpotqa", sys.argv[1:])
