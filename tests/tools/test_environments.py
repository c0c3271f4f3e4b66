"""These tests drive environments outside the worker, without a model."""

import asyncio
import inspect
import sys

import cloudpickle
import psutil
import pytest
from transformers.utils import get_json_schema

from hybridlink.config.loader import validate
from hybridlink.errors import InputError
from tests.support import environments as classes
from tests.support.openenv import serve
from tests.support.tiny import free_port, left_over
from tools.base import ToolResult, ToolUnavailable
from tools.environments.base import EnvironmentFailed
from tools.environments.environments import open_environments
from tools.plugins.hosted import HostedFunction
from tools.settings import EnvironmentSettings, PluginSettings

FILE = classes.__file__
MCP_SERVER = """
from mcp.server.mcpserver import MCPServer
server, count = MCPServer("counter"), [0]

@server.tool()
def reset(start: int) -> str:
    count[0] = start
    return f"From {start}."

@server.tool()
def add(amount: int) -> int:
    "Adds."
    count[0] += amount
    return count[0]

@server.tool()
def respond(reply: str) -> str | None:
    return "Go on." if reply == "Hi." else None

@server.tool()
def get_reward() -> float:
    return count[0]

server.run()
"""


def opened(environment, **limits):
    return open_environments(EnvironmentSettings(environment=environment, environment_limits=limits))


def run(environments, *episodes):
    """Run all episodes at once. Each is an async function of its session."""

    async def play(episode):
        async with environments.providers[""].session() as session:
            return await episode(session)

    async def together():
        return await asyncio.gather(*map(play, episodes), return_exceptions=True)

    return environments.submit(together()).result(120)


def test_hundreds_of_live_episodes_share_a_few_processes_and_no_state():
    before, all_live = {*psutil.Process().children()}, asyncio.Barrier(300)
    environments = opened(f"{FILE}:Counter", processes=2)
    (tool,) = environments.descriptions[""].tools
    assert (tool["function"]["name"], tool["function"]["parameters"]["required"]) == ("add", ["amount"])

    def episode(start):
        async def play(session):
            await session.reset({"start": start, "unasked": 1})
            await all_live.wait()
            return await session.call("add", {"amount": "2", "wait": 0.05}), await session.get_reward()

        return play

    results = run(environments, *map(episode, range(300)))
    assert results == [(ToolResult(f'{{"count": {start + 2}}}'), start + 2) for start in range(300)]
    hosts = {*psutil.Process().children()} - before
    environments.close()
    assert len(hosts) == 2 and not left_over(hosts, 5)


def test_tools_are_described_as_trl_does_and_their_errors_go_to_the_model():
    environments = opened({"": f"{FILE}:Talk"})
    described = environments.descriptions[""]
    assert described.tools == [get_json_schema(classes.Talk().python)] and described.responds

    async def play(session):
        await session.reset({"fault": "raise", "script": ["Next."]})
        results = [await session.call("python", given) for given in ({"code": "1"}, {"cod": "1"})]
        return results, [await session.respond("A"), await session.respond("B")]

    ((results, said),) = run(environments, play)
    assert results[0] == ToolResult("KeyError: 'no such order'", "error") and said == ["Next.", None]
    assert results[1].status == "error" and "cod: Unexpected" in results[1].text


def test_classes_and_functions_load_from_a_pickle(tmp_path):
    class Local:
        def reset(self):
            return [{"type": "text", "text": "Begin."}]

        def get_reward(self):
            return None

    def twice(number: int):
        return 2 * number

    (tmp_path / "objects.pkl").write_bytes(cloudpickle.dumps({"Local": Local, "double": twice}))
    (reference,) = PluginSettings(functions=f"{tmp_path}/objects.pkl:double").functions
    assert HostedFunction(reference, 30)({"number": 4}) == ToolResult("8")

    async def play(session):
        assert await session.reset({"ignored": 1}) == "Begin."
        await session.get_reward()

    (error,) = run(opened(f"{tmp_path}/objects.pkl:Local"), play)
    assert "'null', which is not a finite number" in str(error)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (None, "mine.py: no such file"),
        ("class Other: pass", "no class is called 'Mine'; the file has Other"),
        ("class Mine: pass", "needs a `reset` method"),
        ("\nimport not_there", "mine.py, line 2: ModuleNotFoundError"),
        ("import os; os._exit(1)", "ended while it loaded"),
    ],
)
def test_a_faulty_file_is_refused_at_the_start(tmp_path, source, message):
    if source:
        (tmp_path / "mine.py").write_text(source)
    with pytest.raises(ToolUnavailable, match=message):
        opened(f"{tmp_path}/mine.py:Mine")


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"environment": "shop.py"}, "FILE.py:CLASS"),
        ({"environment": {"a": "mcp:"}}, "mcp:COMMAND"),
        ({"environment": "http://me:secret@127.0.0.1"}, "no login"),
        ({"environment_limits": {"timeout": 1}}, "no effect"),
    ],
)
def test_faulty_settings_are_refused(values, message):
    with pytest.raises(InputError, match=message) as refusal:
        validate(EnvironmentSettings, values, "options")
    assert "secret" not in str(refusal.value)


def test_a_class_may_use_our_users_beside_a_tools_file_of_its_own(tmp_path):
    (tmp_path / "tools.py").write_text("MINE = 'my own'")
    source = inspect.getsource(classes) + "\nimport tools\nclass Mine(Talk):\n  def reset(self): return tools.MINE"
    (tmp_path / "mine.py").write_text(source.replace("def python(", "def _python("))
    assert run(opened(f"{tmp_path}/mine.py:Mine"), lambda session: session.reset({})) == ["my own"]


@pytest.mark.slow
def test_an_mcp_server_has_a_session_for_each_episode(tmp_path):
    (tmp_path / "server.py").write_text(MCP_SERVER)
    environments = opened(f"mcp:{sys.executable} {tmp_path}/server.py", processes=2)
    described = environments.descriptions[""]
    assert (described.tool_names, described.required_columns) == (["add"], ("start",))

    def episode(start):
        async def play(session):
            opening, result = await session.reset({"start": start, "id": 1}), await session.call("add", {"amount": 2})
            return opening, result, await session.respond("Hi."), await session.respond(""), await session.get_reward()

        return play

    expected = [(f"From {start}.", ToolResult(str(start + 2)), "Go on.", None, start + 2) for start in range(3)]
    assert run(environments, *map(episode, range(3))) == expected
    with pytest.raises(ToolUnavailable, match="did not start: no database"):
        opened(f"mcp:{sys.executable} -c 'exit(\"no database\")'")


@pytest.mark.slow
def test_episodes_queue_for_an_openenv_servers_sessions():
    def episode(start):
        async def play(session):
            opening = await session.reset({"seed": start})
            moves = [await session.call("step", {"by": by}) for by in ("far", 1, 9 - start, 1)]
            return opening, [move.status for move in moves], moves[2].text, await session.get_reward()

        return play

    with serve("Line", sessions=2) as url:
        environments = opened(url)
        (tool,) = environments.descriptions[""].tools
        assert tool["function"]["description"] == "Move along the line."
        assert [*tool["function"]["parameters"]["properties"]] == ["by", "tool_name"]
        results = run(environments, *map(episode, range(7)))
    assert results == [(f"At {start}.", ["error", "ok", "ok", "error"], "At 10.", 0.75) for start in range(7)]
    assert isinstance(run(environments, episode(0))[0], OSError | EnvironmentFailed)
    with pytest.raises(ToolUnavailable, match="no OpenEnv server answers"):
        opened(f"http://127.0.0.1:{free_port()}")
