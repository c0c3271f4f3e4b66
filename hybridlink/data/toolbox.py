"""Tool names from a checkpoint or a config become tools here. Only settings can name code; a checkpoint cannot."""

import importlib.util
from collections.abc import Callable, Iterable
from typing import Any

from hybridlink.errors import suggest
from hybridlink.model.schemas import BUILT_IN
from hybridlink.utils.installation import install_command
from tools.base import Tool, ToolUnavailable
from tools.plugins.hosted import HostedFunction
from tools.plugins.tool import PluginTool, local_tool
from tools.sandbox.python import PythonTool
from tools.search.tool import SearchTool
from tools.settings import SearchSettings, ToolSettings


def build_tools(
    wanted: Iterable[str | Callable[..., Any]], settings: ToolSettings, all_plugins: bool = False
) -> list[Tool]:
    """Build tools from names, functions and tools. `all_plugins` adds the plug-ins that `wanted` leaves out."""
    wanted = list(wanted)
    names = [name for name in wanted if isinstance(name, str)]
    plugins = _plugins(settings) if names or all_plugins else {}
    tools = [_as_tool(given, settings) for given in wanted if not isinstance(given, str)]
    for name in dict.fromkeys([*names, *(plugins if all_plugins else ())]):
        if name in plugins:
            tools.append(plugins[name])
        elif name in BUILT_IN:
            tools.append(PythonTool(settings.python) if name == "python" else search_tool(settings.search))
        else:
            raise ToolUnavailable(
                f"no tool is called {name!r}. Supply it with --plugins.functions FILE.py:{name} or --plugins.mcp "
                f"COMMAND, or set --tools: {suggest(name, BUILT_IN | plugins)}"
            )
    return tools


def describe_tools(names: Iterable[str], settings: ToolSettings) -> list[tuple[str, str]]:
    """Pair each name with its description for a system prompt. The tools need not be installed."""
    known = BUILT_IN | {name: tool.description for name, tool in _plugins(settings).items()}
    return [(name, known.get(name, f"calls {name}")) for name in names]


def search_tool(settings: SearchSettings) -> SearchTool:
    if settings.backend != "bm25":
        from tools.search.remote import SearchR1, Tavily

        return SearchTool(Tavily(settings) if settings.backend == "tavily" else SearchR1(settings), settings)
    if settings.corpus is None:
        raise ToolUnavailable("the search tool has nothing to search; give --search.corpus FILE or a --search.backend")
    from hybridlink.data.corpus import open_index

    return SearchTool(open_index(settings.corpus, settings.index_dir), settings)


def sandbox_name(tools: Iterable[Tool]) -> str | None:
    """Name the sandbox that runs the model's code, for a run's record."""
    return next((tool.sandbox.name for tool in tools if isinstance(tool, PythonTool)), None)


def _as_tool(given: Any, settings: ToolSettings) -> Tool:
    return given if hasattr(given, "description") else local_tool(given, settings.plugins.max_output_chars)


def _plugins(settings: ToolSettings) -> dict[str, PluginTool]:
    """A name goes to a function, else to a built-in tool that is set up, else to the first server that has it."""
    plugins, found = settings.plugins, dict[str, PluginTool]()
    for reference in plugins.functions:
        function = HostedFunction(reference, plugins.timeout, plugins.processes)
        if function.name in found:
            raise ToolUnavailable(f"plugins.functions: two functions are called {function.name!r}")
        found[function.name] = PluginTool(function.tool_schema(), function, plugins.max_output_chars)
    if plugins.mcp:
        if not importlib.util.find_spec("mcp"):
            raise ToolUnavailable(f"plugins.mcp needs the `mcp` package; run `{install_command('mcp')}`")
        from tools.plugins.mcp_server import server_tools

        taken = ("python", "search") if settings.search.corpus or settings.search.backend != "bm25" else ("python",)
        for server in plugins.mcp:
            found = {tool.name: tool for tool in server_tools(server, plugins) if tool.name not in taken} | found
    return found
