"""A tool has one schema however it is given, and a checkpoint is shown the schemas that it was trained with."""

import os
import runpy
import subprocess
import sys
import textwrap

import pytest
from transformers.utils import get_json_schema

from hybridlink.data.toolbox import build_tools
from hybridlink.errors import InputError
from hybridlink.model.messages import read_messages
from hybridlink.model.schemas import as_trained, check_schemas, schemas_to_store, tool_schemas
from tools.base import tool_schema
from tools.environments.environments import open_environments
from tools.settings import EnvironmentSettings, ToolSettings

SHOP = '''
class Shop:
    def reset(self): ...

    def stock(self, item: str, shelf: int = 1) -> int:
        """Count an item.

        Args:
            item: What to count.
            shelf: Where to look.
        """

    def pack(self, jars):
        """Pack jars.

        They go into crates."""

stock, pack = Shop().stock, Shop().pack
'''
PAGED_SERVER = """
    import json, sys

    PAGES = {None: ("first", ""), "": ("second", "more"), "more": ("third", "")}
    for request in map(json.loads, sys.stdin):
        reply = {"error": {"code": -32601, "message": "unknown"}}
        if request["method"] == "initialize":
            about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "paged", "version": "1"}}
            reply = {"result": about | {"protocolVersion": request["params"]["protocolVersion"]}}
        elif request["method"] == "tools/list":
            name, cursor = PAGES[request.get("params", {}).get("cursor")]
            reply = {"result": {"tools": [{"name": name, "inputSchema": {"type": "object"}}], "nextCursor": cursor}}
        if "id" in request:
            print(json.dumps({"jsonrpc": "2.0", "id": request["id"]} | reply), flush=True)
"""


def schema(name, description="", required=(), **properties):
    return tool_schema(name, description, {"type": "object", "properties": properties, "required": [*required]})


def test_a_method_a_plugin_and_an_agents_function_have_one_schema(tmp_path):
    (file := tmp_path / "shop.py").write_text(SHOP)
    shop = runpy.run_path(str(file))
    environments = open_environments(EnvironmentSettings(environment=f"{file}:Shop"))
    methods = environments.descriptions[""].tools
    environments.close()
    plugins = ToolSettings(plugins={"functions": [f"{file}:pack", f"{file}:stock"]})
    assert tool_schemas(build_tools((), plugins, all_plugins=True)) == methods
    assert tool_schemas(build_tools([shop["pack"], shop["stock"]], ToolSettings())) == methods
    assert methods[1] == get_json_schema(shop["stock"])


def test_tools_are_shown_in_the_wording_and_the_order_of_training():
    stock, pack = schema("stock", "Count.", ["item"], item={"description": "What."}), schema("pack", "Pack.", size={})
    trained = schemas_to_store([stock, pack, stock, schema("vague", "This."), schema("vague", "That.")])
    assert trained == (stock, pack)
    reworded, narrowed, new = (
        schema("stock", "Other.", ["item"], item={}),
        schema("pack", size={"enum": [1]}),
        schema("x"),
    )
    assert as_trained([new, narrowed, reworded], trained) == [stock, narrowed, new]
    assert schemas_to_store(schema(f"tool{number}") for number in range(100)) == ()


def test_a_tool_that_would_reject_the_trained_calls_is_refused():
    trained = [schema("stock", item={})]
    check_schemas([schema("stock", item={}, shelf={}), schema("pack")], trained)
    with pytest.raises(InputError, match=r"trained to call stock\(item\), but the given tool has no parameter 'item'"):
        check_schemas([schema("stock", thing={})], trained)
    with pytest.raises(InputError, match="requires 'shelf'"):
        check_schemas([schema("stock", required=["shelf"], item={}, shelf={})], trained)


def test_an_mcp_servers_pages_go_on_after_an_empty_cursor(tmp_path):
    (file := tmp_path / "server.py").write_text(textwrap.dedent(PAGED_SERVER))
    settings = ToolSettings(plugins={"mcp": {"command": [sys.executable, str(file)]}})
    assert {tool.name for tool in build_tools((), settings, all_plugins=True)} == {"first", "second", "third"}


def test_text_parts_are_joined_by_line_breaks():
    parts = [{"type": "text", "text": text} for text in ("Context: 12", "7 apples?")]
    assert read_messages([{"role": "user", "content": parts}])[0]["content"] == "Context: 12\n7 apples?"


def test_tools_work_under_an_ascii_locale(tmp_path):
    source = "def shout(word):\n    print(word)\n    return word.upper()"
    (file := tmp_path / "mine.py").write_text(source)
    script = f"""
        from tools.plugins.hosted import HostedFunction
        from tools.sandbox.python import PythonTool
        assert PythonTool()("print('Zo\\xeb')").text == "Zo\\xeb"
        assert HostedFunction({f"{file}:shout"!r}, 30)({{"word": "Zo\\xeb"}}).text == "ZO\\xcb"
    """
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    subprocess.run([sys.executable, "-c", textwrap.dedent(script)], env=os.environ | ascii_only, check=True)
