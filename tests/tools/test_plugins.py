"""Users' functions and MCP servers work as tools, and functions as rewards."""

import gc
import json
import shlex
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields

import psutil
import pytest

import train_rl
import train_sft
from hybridlink.data.toolbox import build_tools
from hybridlink.errors import InputError
from hybridlink.training.rl.setup import prepare
from hybridlink.training.sft.config import SFTConfig
from hybridlink.training.sft.examples import describe
from hybridlink.training.sft.token_cache import Survey
from rewards.plugins import Attempt, evaluate
from rollout import Agent, Sampling
from tests.support.mock_search import KEY, replies, serve
from tests.support.tiny import ROOT, read_lines, rl_settings, write_rows
from tools.base import ToolResult, ToolUnavailable
from tools.plugins.hosted import HostedFunction
from tools.settings import ToolSettings

TO_METRES = f"{ROOT}/examples/unit_tool.py:to_metres"
GROUNDED = f"{ROOT}/examples/grounded_reward.py:grounded"
CALENDAR = shlex.join([sys.executable, f"{ROOT}/examples/calendar_server.py"])
QUESTION = "How long is 2 km?"
MOODY = """
    import os, re, sys

    def moody(mood: str):
        print("a stray print", flush=True)
        if mood == "hang":
            re.fullmatch("(a+)+", "a" * 99 + "b")  # This holds the GIL.
        if mood == "die":
            os._exit(3)
        if mood == "throw":
            raise OSError("no entry for " + os.environ.get("SHOP_API_KEY", "anyone"))
        return "x" * 3_000_000 if mood == "flood" else str(os.getpid())
"""


def write(path, source):
    path.write_text(textwrap.dedent(source))
    return path


def plugins(**settings):
    return {tool.name: tool for tool in build_tools((), ToolSettings(plugins=settings), all_plugins=True)}


def test_the_example_tool_is_described_and_checks_its_arguments(cli):
    printed = cli("tool", "call", "to_metres", '{"value": "3", "unit": "ft"}', "--plugins.functions", TO_METRES)
    assert printed == "<result>0.9144</result>\n"
    tool = plugins(functions=TO_METRES)["to_metres"]
    assert tool.description == "Converts a length to metres. Arguments: value (number), unit (string)"
    assert tool({"value": 1}) == ToolResult("unit: Missing required argument", "error")
    assert tool({"value": 1, "unit": "ell"}) == ToolResult("ValueError: the units are km, cm, mi, yd, ft, in", "error")


def test_a_function_that_throws_floods_hangs_or_dies_costs_one_call(tmp_path, monkeypatch):
    monkeypatch.setenv("SHOP_API_KEY", "0123456789abcdefgh")
    reference = f"{write(tmp_path / 'mine.py', MOODY)}:moody"
    tool = plugins(functions=reference, timeout=2, max_output_chars=60)["moody"]
    assert tool({"mood": "throw"}) == ToolResult("OSError: no entry for [SHOP_API_KEY]", "failed")
    assert tool({"mood": "flood"}) == ToolResult(f"{'x' * 30}\n[output cut]\n{'x' * 30}")
    for mood, message in {"hang": "no result within 2 s", "die": "its process ended"}.items():
        process = int(tool({"mood": "calm"}).text)
        assert tool({"mood": mood}) == ToolResult(message, "failed") and not psutil.pid_exists(process)
    process = int(tool({"mood": "calm"}).text)
    del tool
    assert not psutil.pid_exists(process)


def test_a_file_may_have_any_name_import_its_neighbours_and_replace_search(tmp_path):
    write(tmp_path / "rewards.py", "PAGES = ['a', 'b']")
    source = """
        from __future__ import annotations
        import asyncio
        from rewards import PAGES

        async def search(query: str, count: int = 1):
            await asyncio.sleep(0.05)
            return {query: PAGES[:count]}
    """
    tool = plugins(functions=f"{write(tmp_path / 'tools.py', source)}:search", processes=2)["search"]
    with ThreadPoolExecutor(5) as threads:
        assert [result.text for result in threads.map(tool, "åbcde")] == [f'{{"{query}": ["a"]}}' for query in "åbcde"]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("x = 1\nimport no_such_module", "mine.py, line 2: ModuleNotFoundError"),
        ("def mine(:", "line 1"),
        ("def other(): ...", "no function is called 'mine'; the file has other"),
        ("import os; os._exit(0)", "mine.py did not load"),
        (None, "mine.py: no such file"),
    ],
)
def test_a_file_that_does_not_load_is_refused_at_the_start(cli, tmp_path, source, message):
    if source:
        write(tmp_path / "mine.py", source)
    assert message in cli("tool", "call", "--plugins.functions", f"{tmp_path}/mine.py:mine", ok=False)


def test_the_example_server_answers_and_leaves_no_process():
    before = set(psutil.Process().children())
    tools = plugins(mcp=CALENDAR)
    assert tools["days_between"].description.endswith("Arguments: start (string), end (string)")
    assert tools["weekday"]({"day": "1969-07-20"}) == ToolResult("Sunday")
    assert tools["days_between"]({"start": "2024-02-01", "end": "2024-03-01"}) == ToolResult("29")
    assert tools["weekday"]({"day": "soon"}).status == "error"
    (server,) = set(psutil.Process().children()) - before
    del tools
    gc.collect()
    assert not server.is_running()


def test_a_server_gets_only_the_variables_named_and_is_replaced_when_it_hangs_or_dies(tmp_path, monkeypatch):
    monkeypatch.setenv("SHOP_API_KEY", "0123456789abcdefgh")
    monkeypatch.setenv("REGION", "north")
    source = """
    from mcp.server.mcpserver import MCPServer
    server = MCPServer("moody")
    server.tool()(moody)
    server.tool("variables")(lambda: " ".join(os.environ))
    server.run()
    """
    write(tmp_path / "server.py", MOODY + source)
    tools = plugins(mcp={"command": [sys.executable, "server.py"], "cwd": tmp_path, "env": "REGION"}, timeout=2)
    variables = tools["variables"]({}).text.split()
    assert "REGION" in variables and "SHOP_API_KEY" not in variables
    for mood in ("hang", "die"):
        process = int(tools["moody"]({"mood": "calm"}).text)
        assert tools["moody"]({"mood": mood}).status == "failed" and not psutil.pid_exists(process)


def test_the_text_of_an_embedded_resource_reaches_the_model(tmp_path):
    source = """
        from mcp import types
        from mcp.server.mcpserver import MCPServer
        server = MCPServer("files")

        @server.tool()
        def read():
            return [
                types.EmbeddedResource(resource=types.TextResourceContents(uri="file:///a.txt", text="Oslo")),
                types.EmbeddedResource(resource=types.BlobResourceContents(uri="file:///b.bin", blob="AA==")),
                types.ResourceLink(uri="file:///c.txt", name="c"),
                types.ImageContent(data="AA==", mime_type="image/png"),
            ]

        server.run()
    """
    tools = plugins(mcp={"command": [sys.executable, str(write(tmp_path / "server.py", source))]})
    assert tools["read"]({}) == ToolResult("Oslo\n[resource: file:///b.bin]\n[resource_link: file:///c.txt]\n[image]")


@pytest.mark.parametrize(
    ("server", "message"),
    [
        ("no-such-server-command", "did not start: [Errno 2]"),
        (f"{sys.executable} -c 'exit(\"bad token\")'", "did not start: bad token"),
        ("{command: x, env: [NOT_SET_AT_ALL]}", "NOT_SET_AT_ALL, which is not set"),
        ("{command: x, env: {TOKEN: hunter2}}", "`env` lists names"),
    ],
)
def test_a_server_that_cannot_start_is_refused(cli, server, message):
    error = cli("tool", "call", "--plugins.mcp", server, ok=False)
    assert message in error and "hunter2" not in error


@pytest.fixture(scope="module")
def agent(tmp_path_factory, base):
    """Train a tiny text agent that converts, searches, and then gives the result or a guess."""
    folder = tmp_path_factory.mktemp("agent")
    call = json.dumps({"name": "to_metres", "arguments": {"value": 2, "unit": "km"}})
    rounds = [
        {"assistant": f"<think>Plan:</think><tool>{call}</tool>", "tool_result": "<result>2000</result>"},
        {"assistant": "<search>km</search>", "tool_result": "<result>Page 1: km</result>"},
    ]
    rows = [
        {"question": QUESTION, "rounds": [*rounds, {"assistant": f"<answer>\\boxed{{{n}}}</answer>"}], "answer": 2000}
        for n in (2000, 2000, 7)
    ]
    stages = {"format_activation": {"epochs": 160, "lr": 8e-3}, "self_conditioned": {"epochs": 0}}
    settings = {
        "text_only": True,
        "system_prompt": "Be brief.",
        "batch_size": 3,
        "micro_batch_size": 3,
        "save_every": 1000,
    }
    data = str(write_rows(folder / "rows.jsonl", rows))
    train_sft.train(SFTConfig(model=str(base), output=folder, data=data, stages=stages, **settings))
    write_rows(folder / "corpus.jsonl", [{"text": "km"}])
    return folder


def local_search(agent):
    return {"corpus": agent / "corpus.jsonl", "index_dir": agent / "index"}


def test_sft_describes_the_plugins_that_its_data_calls(agent, base):
    config = SFTConfig(
        model=str(base), output=agent, data=str(agent / "rows.jsonl"), text_only=True, plugins={"functions": TO_METRES}
    )
    trajectories = config.data[0].trajectories(config.python)
    prompt = describe([Survey.of(trajectories)], config).system_prompt
    assert "<search>...</search> looks a phrase up" in prompt and "Converts a length to metres. Arguments" in prompt


def test_ask_and_eval_need_the_tools_named_again(cli, agent):
    model = ["--model", agent, "--temperature", 0]
    assert "--search.corpus FILE" in cli("ask", QUESTION, *model, ok=False)
    model += [word for key, value in local_search(agent).items() for word in (f"--search.{key}", value)]
    assert "--plugins.functions FILE.py:to_metres" in cli("ask", QUESTION, *model, ok=False)
    model += ["--plugins.functions", TO_METRES]
    output = json.loads(cli("ask", QUESTION, *model, "--json"))["output"]
    assert "<result>2000</result><search>km</search><result>Page 1: km</result>" in output
    cli("eval", *model, "--task", "math", "--data", agent / "rows.jsonl", "--out", agent / "eval")
    assert {row["output"] for row in read_lines(agent / "eval" / "episodes.jsonl")} == {output}


def test_an_agent_takes_functions_and_names(agent):
    def to_metres(value: int, unit: str):
        return [value, unit]

    loaded = Agent.from_pretrained(agent, tools=[to_metres], tool_settings={"search": local_search(agent)})
    assert '<result>[2, "km"]</result>' in loaded.run(QUESTION, sampling=Sampling(temperature=0)).output
    with pytest.raises(ToolUnavailable, match="nothing to search"):
        Agent.from_pretrained(agent, tools=[to_metres, "search"])
    with pytest.raises(InputError, match="did you mean 'search'"):
        Agent.from_pretrained(agent, tool_settings={"serach": {}})


def test_a_reward_that_asks_for_something_unknown_is_refused_at_the_start(agent, tmp_path):
    reference = f"{write(tmp_path / 'mine.py', 'def mine(outputs): ...')}:mine"
    config = rl_settings(agent, agent / "rows.jsonl", tmp_path, tools=[], reward={"functions": reference})
    with pytest.raises(InputError, match="asks for 'outputs'; did you mean 'output'"):
        train_rl.train(config)


@pytest.mark.slow
def test_rl_in_ray_workers_with_a_tool_two_rewards_and_a_key(agent, tmp_path, monkeypatch, capfd, caplog):
    mine = write(tmp_path / "mine.py", "def fussy(id, **_): return {'0': True, '1': 1}[id]")  # The third row raises.
    monkeypatch.setenv("TAVILY_API_KEY", KEY)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.chdir(ROOT)
    with serve() as server:
        server.script = [replies(200, {"results": [{"content": "km"}], "login": KEY})]
        config = rl_settings(
            agent,
            agent / "rows.jsonl",
            tmp_path / "run",
            **{"steps": 1, "group_size": 8, "temperature": 0.7, "rules": {"budget": 180}, "system_prompt": "Be brief."},
            search={"backend": "tavily", "url": f"{server.url}/search"},
            plugins={"functions": "examples/unit_tool.py:to_metres"},
            reward={"functions": [{"function": GROUNDED, "weight": 10}, f"{mine}:fussy"]},
        )
        train_rl.train(config)
    (metrics,) = read_lines(config.output / "metrics.jsonl")
    assert (metrics["groups"], metrics["dropped_groups"], metrics["reward_failures"]) == (3, 1, 8)
    scored = 2 / 3  # The third group's episodes count as 0 in every mean.
    assert 0 < metrics["reward_of_grounded"] < scored == pytest.approx(metrics["reward_of_fussy"])
    built_in = metrics["accuracy"] - (scored - metrics["well_formed"])
    assert metrics["reward"] == pytest.approx(built_in + 10 * metrics["reward_of_grounded"] + scored, abs=0.1)
    assert metrics["grad_norm"] > 0

    assert server.logins[0] == f"Bearer {KEY}" and KEY not in "".join(capfd.readouterr()) + caplog.text
    assert not [path for path in config.output.rglob("*") if path.is_file() and KEY.encode() in path.read_bytes()]
    assert str(ROOT) not in (config.output / "final" / "hybridlink.json").read_text()


def test_rl_adds_a_new_tool_to_the_agent_and_to_its_prompt(agent, tmp_path):
    mine = write(tmp_path / "mine.py", 'def clock():\n    "Tells the time."')
    settings = {"plugins": {"functions": [TO_METRES, f"{mine}:clock"]}, "search": local_search(agent)}
    agent_config = prepare(rl_settings(agent, agent / "rows.jsonl", tmp_path, **settings)).agent_config
    assert agent_config.tools == ("search", "to_metres", "clock")
    assert agent_config.system_prompt.startswith(
        'Be brief.\n<tool>{"name": "clock", "arguments": ...}</tool> Tells the time.'
    )


@pytest.mark.parametrize("parameters", ["**given", "id, **given", "*args, **given"])
def test_a_reward_with_kwargs_gets_every_argument(tmp_path, parameters):
    source = f"def mine({parameters}): return len(given) + ('id' not in given)"
    names = [field.name for field in fields(Attempt)]
    function = HostedFunction(f"{write(tmp_path / 'mine.py', source)}:mine", timeout=30)
    attempt = Attempt(**{name: name for name in names} | {"row": {"level": 3}})
    assert evaluate(function, attempt).reward == len([*names, "level"])
