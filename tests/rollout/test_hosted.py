"""These episodes act on a user's class, which runs in other processes."""

import psutil
import pytest

from hybridlink.config.generation import Rules, Sampling
from hybridlink.data.problems import Problem
from hybridlink.episode import Prompt, Text, Thought
from hybridlink.model.checkpoint import load_model
from hybridlink.model.messages import to_messages
from rollout.envs.base import ToolEnvironment
from rollout.envs.problems import run_problem
from rollout.episode import make_request
from rollout.loading import make_engine
from tests.support import environments as classes
from tests.support.mock_judge import mock_judge
from tests.support.tiny import EIGHT, calls, favour, left_over
from tools.environments.environments import open_environments
from tools.settings import EnvironmentSettings


@pytest.fixture(scope="module")
def agent(trained):
    return load_model(trained, "cpu")


@pytest.fixture(scope="module")
def talk():
    limits = {"processes": 1, "timeout": 3}
    return open_environments(EnvironmentSettings(environment=f"{classes.__file__}:Talk", environment_limits=limits))


def play(model, environments, problems, temperature=0, budget=100):
    engine, no_tools = make_engine(model), ToolEnvironment()

    def first_request(prompt, tools):
        return make_request(model, prompt, Rules(budget=budget), Sampling(temperature=temperature), 1, tools=tools)

    episodes = engine.gather(run_problem(engine, no_tools, environments, each, first_request) for each in problems)
    assert not engine.core.cached and not engine.core.active
    return episodes


def sums(*faults, log=None):
    pairs = zip(EIGHT, faults, strict=False)
    return [Problem("0", row["question"], (), row={"fault": fault, "log": fault and log}) for row, fault in pairs]


@pytest.mark.parametrize(
    ("faults", "reason"),
    [
        (["crash"], "python: its process crashed"),
        (["exit"], "SystemExit"),
        pytest.param(["hang"], "python: no result within 3 s", marks=pytest.mark.slow),
        pytest.param(["keep the GIL"], "was stuck for 3 s", marks=pytest.mark.slow),
        pytest.param(["crash", "hang", "crash"], "python: ", marks=pytest.mark.slow),
    ],
)
def test_a_crash_or_a_hang_costs_one_episode(agent, talk, faults, reason, tmp_path):
    episodes = play(agent, talk, sums(None, None, *faults, None, None, log=str(tmp_path / "log")))
    for index, (episode, row) in enumerate(zip(episodes, EIGHT, strict=False)):
        if 2 <= index < 2 + len(faults):
            assert reason in episode.failure and (episode.end, episode.reward) == ("invalid:environment", None)
        else:
            assert calls(episode) == [("python", f"<result>{row['answer']}</result>", "ok")]
            assert (episode.failure, episode.reward) == (None, 1)
    if faults == ["hang"]:  # The process whose thread still sleeps is gone.
        host = int((tmp_path / "log").read_text().split()[-1])
        assert not left_over([child for child in psutil.Process().children() if child.pid == host], 5)


def test_three_turns_replay_as_sampled_and_only_the_agents_tokens_have_a_loss(agent, talk):
    first, *script = (row["question"] for row in EIGHT[:3])
    (episode,) = play(agent, talk, [Problem("0", "", (), row={"opening": first, "script": script})], 0.7, 300)
    assert [prompt.text for prompt in episode.of_type(Prompt)] == [first, *script] and episode.reward == 3
    assert episode.tool_calls and episode.latent_steps
    layout = agent.lay_out([episode])
    assert agent.replay(layout, 0.7).tolist() == pytest.approx(episode.logprobs, abs=2e-4)
    lengths = [part.steps + part.closed if isinstance(part, Thought) else len(part.ids) for part in episode.segments]
    for part, trained in zip(episode.segments, layout.sampled.split(lengths), strict=True):
        assert {*trained.tolist()} == {isinstance(part, Text)}


def test_an_endpoint_plays_the_user(model, talk):
    favour(model, {model.renderer.end_of_turn: 99})
    said = iter(["<think>hm</think>And 2 plus 2?", "Thanks. ###STOP###", 400])
    with mock_judge(lambda _: next(said)) as server:
        problem = Problem("0", "Hi", (), row={"url": server.url})
        patient = open_environments(EnvironmentSettings(environment=f"{classes.__file__}:Talk"))
        (episode,), (failed,) = play(model, patient, [problem]), play(model, patient, [problem])
    assert [said["content"] for said in to_messages(episode) if said["role"] == "user"] == ["Hi", "And 2 plus 2?"]
    request = server.requests[1]
    assert [message["role"] for message in request["messages"]] == ["system", "user", "assistant", "user"]
    assert (request["seed"], request["key"], episode.reward) == (1, "Bearer none", 2)
    assert failed.failure.startswith("respond: ") and "BadRequestError" in failed.failure
