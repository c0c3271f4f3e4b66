"""`hybridlink tool ...`: see what the model would see."""

import argparse
import sys

from hybridlink.config import load_config
from hybridlink.markup import wrap_result
from tools.python import PythonTool
from tools.settings import PythonSettings


def python(parser: argparse.ArgumentParser, argv: list[str]) -> None:
    """Run the code on stdin in the sandbox, and print the observation that the model would get."""
    parser.epilog = "Options: " + ", ".join(f"--{key}" for key in PythonSettings.model_fields)
    tool = PythonTool(load_config(PythonSettings, None, parser.parse_known_args(argv)[1]))
    print(wrap_result(tool(sys.stdin.buffer.read().decode("utf-8-sig", errors="replace")).text))
