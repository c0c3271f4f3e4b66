"""`hybridlink score`"""

import argparse
import json

from hybridlink.data.io.readers import read_rows
from hybridlink.data.problems import parse_answers
from hybridlink.errors import InputError
from rewards.scorers import registry as scorers
from rewards.scorers.extraction import prediction


def score(parser: argparse.ArgumentParser, argv: list[str]) -> None:
    """For each row {"output", "answer"} of a file, print {"score": x}."""
    parser.add_argument("file")
    parser.add_argument("--kind", choices=list(scorers.SCORERS), default="math")
    args = parser.parse_args(argv)
    for row in read_rows(args.file):
        if "output" not in row.values:
            raise InputError(f"{row.where}: no `output`")
        output = "" if row.values["output"] is None else str(row.values["output"])
        print(
            json.dumps({"score": scorers.score(prediction(output, args.kind), parse_answers(row), args.kind)}),
            flush=True,
        )
