"""`hybridlink tool ...`: see what the model would see."""

import argparse
import sys

from hybridlink.config import load_config, validate
from hybridlink.console import printable
from hybridlink.errors import InputError
from hybridlink.markup import wrap_result
from hybridlink.toolbox import search_tool
from tools.python import PythonTool
from tools.settings import PythonSettings, SearchSettings


def python(parser: argparse.ArgumentParser, argv: list[str]) -> None:
    """Run the code on stdin in the sandbox, and print the observation that the model would get."""
    parser.epilog = "Options: " + ", ".join(f"--{key}" for key in PythonSettings.model_fields)
    tool = PythonTool(load_config(PythonSettings, None, parser.parse_known_args(argv)[1]))
    print(wrap_result(tool(sys.stdin.buffer.read().decode("utf-8-sig", errors="replace")).text))


def search(parser: argparse.ArgumentParser, argv: list[str]) -> None:
    """Look a query up, and print the observation that the model would get."""
    parser.add_argument("query")
    for key, field in SearchSettings.model_fields.items():
        parser.add_argument(f"--{key.replace('_', '-')}", metavar="X", help=f"default: {field.default}")
    args = vars(parser.parse_args(argv))
    query = args.pop("query")
    settings = validate(SearchSettings, {key: value for key, value in args.items() if value is not None}, "options")
    result = search_tool(settings)(query)
    if result.status != "ok":
        raise InputError(result.text)
    print(printable(wrap_result(result.text)))
