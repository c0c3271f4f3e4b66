"""The `hybridlink tool` commands run a tool and print what the model would see."""

import argparse
import json
import sys
from contextlib import suppress
from itertools import takewhile

from hybridlink.config.flags import parse_with
from hybridlink.config.loader import load_config
from hybridlink.data.toolbox import build_tools, search_tool
from hybridlink.errors import InputError
from hybridlink.markup import tool_line, wrap_result
from hybridlink.utils.console import printable
from hybridlink.utils.text import read_text
from tools.base import PLAIN_TOOLS, ToolResult
from tools.sandbox.python import PythonTool
from tools.settings import PythonSettings, SearchSettings, ToolSettings


def python(parser: argparse.ArgumentParser, argv: list[str]) -> None:
    """Run the code on stdin in the sandbox, and print the observation that the model would get."""
    tool = PythonTool(parse_with(PythonSettings, parser, argv)[1])
    print(wrap_result(tool(read_text(sys.stdin.buffer, "stdin")).text))


def search(parser: argparse.ArgumentParser, argv: list[str]) -> None:
    """Look a query up, and print the observation that the model would get."""
    parser.add_argument("query", help="what the model would put between the search tags")
    args, settings = parse_with(SearchSettings, parser, argv)
    _show(search_tool(settings)(args.query))


def call(parser: argparse.ArgumentParser, argv: list[str]) -> None:
    """Call a plug-in, and print the observation that the model would get. Without a name, describe the plug-ins."""
    parser.add_argument("name", nargs="?", help="the tool to call")
    parser.add_argument("arguments", nargs="?", default="{}", help="a JSON object; for python and search, text")
    # The loader reads the flags, since they may reach into a list's item, as --plugins.mcp.command does.
    words = list(takewhile(lambda word: not word.startswith("--"), argv))
    args, _ = parse_with(ToolSettings, parser, argv if "--help" in argv else words, hidden=["python", "search"])
    settings = load_config(ToolSettings, None, argv[len(words) :])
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
