"""python -m benchmarks.tools sandbox | index CORPUS... | math-verify TESTS"""

import argparse
from collections.abc import Callable
from pathlib import Path

from benchmarks.tools.measures import index, math_verify, sandbox


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tools")
    commands = parser.add_subparsers(required=True)

    def command(run: Callable[..., None]) -> argparse.ArgumentParser:
        added = commands.add_parser(run.__name__.replace("_", "-"), help=run.__doc__)
        added.set_defaults(run=run)
        return added

    command(sandbox).add_argument("--calls", type=int, default=64)
    (indexing := command(index)).add_argument("corpora", type=Path, nargs="+")
    indexing.add_argument("--passages", type=int, default=100_000)
    command(math_verify).add_argument("tests", type=Path)
    args = vars(parser.parse_args())
    args.pop("run")(**args)


if __name__ == "__main__":
    main()
