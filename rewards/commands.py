"""`hybridlink score` scores saved outputs against their gold answers."""

import argparse
import json
from typing import get_args

from hybridlink.data.io.readers import read_rows
from hybridlink.data.io.rows import Decimals
from hybridlink.data.problems import parse_answers
from hybridlink.errors import InputError
from rewards.scorers import registry as scorers
from rewards.scorers.extraction import prediction


def score(parser: argparse.ArgumentParser, argv: list[str]) -> None:
    """For each row {"output", "answer"} of a file, print {"score": x}."""
    parser.add_argument("file", help="records with a model's `output` and the gold `answer`")
    parser.add_argument("--kind", choices=list(scorers.SCORERS), default="math", help="the scorer (default: math)")
    parser.add_argument(
        "--decimals",
        choices=get_args(Decimals),
        default="auto",
        help="the decimal mark of a table's numbers; `point` keeps cells as typed (default: auto)",
    )
    args = parser.parse_args(argv)
    for row in read_rows(args.file, decimals=args.decimals):
        if "output" not in row.values:
            raise InputError(f"{row.where}: no `output`")
        output = "" if row.values["output"] is None else str(row.values["output"])
        value = scorers.score(prediction(output, args.kind), parse_answers(row, args.kind), args.kind)
        print(json.dumps({"score": value}), flush=True)
