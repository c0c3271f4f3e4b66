"""`hybridlink tool ...`: see what the model would see."""

import argparse
import json
import sys
from contextlib import suppress

from hybridlink.config.loader import load_config, validate
from hybridlink.data.toolbox import build_tools, search_tool
from hybridlink.errors import InputError
from hybridlink.markup import tool_line, wrap_result
from hybridlink.utils.console import printable
from tools.base import PLAIN_TOOLS, ToolResult
from tools.sandbox.python import PythonTool
from tools.settings import PluginSettings, PythonSettings, SearchSettings, ToolSettings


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
    _show(search_tool(settings)(query))


def call(parser: argparse.ArgumentParser, argv: list[str]) -> None:
    """Call a plug-in, and print the observation that the model would get. Without a name, describe the plug-ins."""
    parser.epilog = "Options, after these: " + ", ".join(f"--plugins.{key}" for key in PluginSettings.model_fields)
    parser.add_argument("name", nargs="?")
    parser.add_argument("arguments", nargs="?", default="{}", help="a JSON object; for python and search, text")
    first_flag = next(
        (index for index, word in enumerate(argv) if word.startswith("--") and word != "--help"), len(argv)
    )
    args, settings = parser.parse_args(argv[:first_flag]), load_config(ToolSettings, None, argv[first_flag:])
    if not args.name:
        if not (tools := build_tools((), settings, all_plugins=True)):
            parser.error("give --plugins.functions FILE.py:FUNCTION or --plugins.mcp COMMAND")
        print(*(printable(tool_line(tool.name, tool.description)) for tool in tools), sep="\n")
        return
    argument = args.arguments
    if args.name not in PLAIN_TOOLS:
        with suppress(ValueError):
            argument = json.loads(argument)
        if not isinstance(argument, dict):
            parser.error("the arguments should be a JSON object")
    _show(build_tools([args.name], settings)[0](argument))


def _show(result: ToolResult) -> None:
    if result.status == "failed":
        raise InputError(printable(" ".join(result.text.split())))
    print(printable(wrap_result(result.text)))
