"""`serve --environment` gives each conversation a session of its own."""

import openai
import pytest

from hybridlink.model.agent_config import AgentConfig
from tests.support.server import scripted
from tests.support.tiny import make_model

TILL = """
import os

class Till:
    def reset(self, start=0, opening=None):
        self.total = start
        return opening

    def python(self, code):
        if code == "crash":
            os._exit(1)
        self.total += sum(int(digit) for digit in code if digit.isdigit())
        return self.total
"""


@pytest.fixture(scope="module")
def till(tmp_path_factory):
    (file := tmp_path_factory.mktemp("till") / "till.py").write_text(TILL)
    return f"{file}:Till"


@pytest.fixture(scope="module")
def server(till, tmp_path_factory):
    model = make_model(tmp_path_factory.mktemp("tiny"), max_position_embeddings=2048)
    model.agent_config = AgentConfig(system_prompt="Be brief.")
    with scripted(model, environment=till, environment_limits={"processes": 1}, conversations=2) as server:
        yield server


def add(server, code, *turns, **extra):
    """Have the model call the till, and return the result that it got."""
    server.say(f"<python>{code}</python>Ok$")
    reasoning = server.chat(*turns, extra_body=extra).choices[0].message.reasoning_content
    return reasoning.partition("<result>")[2].removesuffix("</result>")


def test_each_conversation_keeps_its_own_state_and_cannot_go_back(server):
    row = {"start": 100, "opening": " The till is open."}
    assert add(server, 1, "Ann", row=row) == "101"
    prompt = server.engine.model.renderer.decode(server.engine.sequences[-1].request.prompt.ids)
    assert "Ann The till is open." in prompt and "<python>...</python>" in prompt
    assert add(server, 5, "Bob") == "5"
    assert (add(server, 2, "Ann", "Ok", "More", row=row), add(server, 2, "Bob", "Ok", "More")) == ("103", "7")
    with pytest.raises(openai.APIStatusError, match="environment has moved on"):
        add(server, 2, "Bob", "Ok", "Other")
    assert add(server, 2, "Bob", "Ok", "Other", from_text=True) == "2"
    with pytest.raises(openai.APIStatusError, match="or was closed"):
        add(server, 2, "Ann", "Ok", "More", "Ok", "Again", row=row)


def test_conversations_that_began_alike_do_not_share_a_session(server):
    server.say("Hello$", "Hello$")
    assert server.chat("Hi").choices == server.chat("Hi").choices
    assert [add(server, 3, "Hi", "Hello", name) for name in ("Ann", "Bob")] == ["3", "3"]


def test_a_broken_session_costs_only_its_request(server):
    with pytest.raises(openai.InternalServerError):
        add(server, "crash", "Cy")
    with pytest.raises(openai.BadRequestError, match="one choice"):
        server.chat("Q", n=2)
    assert add(server, 4, "Di") == "4"
