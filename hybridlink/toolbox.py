"""From the tool names in a checkpoint or a config to tools that run."""

from collections.abc import Iterable

from tools.base import Tool, ToolUnavailable
from tools.python import PythonTool
from tools.search import SearchTool
from tools.settings import SearchSettings, ToolSettings


def build_tools(names: Iterable[str], settings: ToolSettings) -> list[Tool]:
    return [_build(name, settings) for name in names]


def describe_tools(names: Iterable[str], settings: ToolSettings) -> list[tuple[str, str]]:
    """Each name with its description, for a system prompt. The tools need not be able to run."""
    known = {tool.name: tool.description for tool in (PythonTool, SearchTool)}
    return [(name, known.get(name, f"calls {name}")) for name in names]


def search_tool(settings: SearchSettings) -> SearchTool:
    if settings.corpus is None:
        raise ToolUnavailable(
            "the search tool has nothing to search; name a file of passages with --search.corpus FILE"
        )
    from hybridlink.corpus import open_index

    return SearchTool(open_index(settings.corpus, settings.index_dir), settings)


def sandbox_name(tools: Iterable[Tool]) -> str | None:
    """Which sandbox runs the code, for the record of a run."""
    return next((tool.sandbox.name for tool in tools if isinstance(tool, PythonTool)), None)


def _build(name: str, settings: ToolSettings) -> Tool:
    if name == "python":
        return PythonTool(settings.python)
    if name == "search":
        return search_tool(settings.search)
    raise ToolUnavailable(
        f"no built-in tool is called {name!r}. Choose the tools with `--tools python`, "
        "or pass your own to Agent.from_pretrained(tools=...)"
    )
