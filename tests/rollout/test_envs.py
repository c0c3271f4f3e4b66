"""The engine only generates; the agent loop drives environments."""

from concurrent.futures import Future
from dataclasses import replace

import pytest

from hybridlink.config.generation import EngineSettings, Rules, Sampling
from hybridlink.episode import Prompt
from hybridlink.model.checkpoint import load_model
from rollout.agent import make_request
from rollout.backends.hf import HfBackend
from rollout.engine.engine import Engine
from rollout.engine.sequence import Mode
from rollout.envs.environment import Environment, completed
from rollout.envs.loop import AgentLoop
from rollout.envs.rollout import run_episode
from tests.support.tiny import EIGHT, Adder, assert_same_episode, calls, favour
from tests.support.uncached import assert_equals_uncached
from tools.base import ToolResult


@pytest.fixture(scope="module")
def agent(trained):
    return load_model(trained, "cpu")


def ask(model, question, sampling=Sampling(), seed=0):  # noqa: B008
    return make_request(model, question, Rules(budget=100), sampling, seed)


class Desk(Environment):
    """Keeps the calls that it gets, and has a script of messages."""

    def __init__(self, opening, *messages, tools=("python",)):
        self.opening, self.messages, self.tools = opening, list(messages), tools
        self.seen, self.replies, self.closed = [], [], 0

    def reset(self):
        return completed(self.opening)

    def call(self, call):
        self.seen.append(call.argument)
        return completed(Adder()(call.argument))

    def respond(self, turn):
        self.replies.append(turn.output)
        return completed(self.messages.pop(0) if self.messages else None)

    def reward(self, episode):
        return completed(float(len(self.replies)))

    def close(self):
        self.closed += 1


def test_the_engine_stops_at_a_call_and_goes_on_from_its_cache(agent):
    settings, request = EngineSettings(), ask(agent, EIGHT[1]["question"])
    engine = Engine(agent, settings, HfBackend(agent, settings))
    sequence = engine.add(request, ["python"])
    for _ in range(100):
        engine.advance()
    assert (sequence.mode, sequence.call.argument) == (Mode.WAITING, "print(3+4)")
    sequence.observe(ToolResult("7"))
    while engine.active:
        engine.advance()
    assert engine.positions_computed == sequence.episode().length - 1
    assert_same_episode(sequence.episode(), AgentLoop(agent, [Adder()]).generate([request])[0])


def test_each_episode_acts_on_its_own_environment(agent):
    loop, desks = AgentLoop(agent), [Desk(row["question"]) for row in EIGHT]
    rollouts = dict(loop.run_rollouts(run_episode(loop, desk, lambda text: ask(agent, text)) for desk in desks))
    for index, (desk, row) in enumerate(zip(desks, EIGHT, strict=True)):
        assert desk.seen == ["print({}+{})".format(*filter(str.isdigit, row["question"]))] and desk.closed == 1
        assert calls(rollouts[index]) == [("python", f"<result>{row['answer']}</result>", "ok")]
        assert rollouts[index].reward == 1
    assert not loop.cached


@pytest.mark.parametrize(("max_replies", "turns", "end"), [(30, 3, "eos"), (2, 2, "max_turns")])
def test_a_conversation_runs_on_one_cache_and_replays_as_it_was_sampled(model, max_replies, turns, end):
    renderer = model.renderer
    favour(model, {renderer.think: 40, renderer.latent: 21, renderer.end_latent: 60, renderer.end_of_turn: 20})
    loop, desk = AgentLoop(model), Desk("Add", "And then?", "Plan", tools=())
    coroutine = run_episode(loop, desk, lambda text: ask(model, text, Sampling(temperature=1), 1), max_replies)
    ((_, episode),) = loop.run_rollouts([coroutine])
    assert [prompt.text for prompt in episode.of_type(Prompt)] == ["Add", "And then?", "Plan"][:turns]
    assert (episode.end, episode.reward, desk.replies) == (end, turns, [turn.output for turn in episode.turns()])
    assert episode.latent_steps and loop.positions_computed == episode.length - 1 and not loop.cached
    assert model.replay(model.lay_out([episode]), 1).tolist() == pytest.approx(episode.logprobs, abs=2e-4)
    assert_equals_uncached(model, episode)


def test_a_caller_can_run_the_tools_itself_and_take_its_time(agent):
    class Client(Environment):
        tools, result = ("python",), Future()

        def call(self, call):
            return self.result

    loop, client = AgentLoop(agent, [Adder()]), Client()
    slow = loop.submit(ask(agent, EIGHT[0]["question"]), environment=client)
    assert loop.generate([ask(agent, EIGHT[1]["question"])])[0].end == "eos"
    loop.step(patience=0)
    assert slow.mode is Mode.WAITING and loop.cached == {slow: len(slow.ids) - 1}
    client.result.set_result(ToolResult("3"))
    while not slow.end:
        loop.step()
    assert slow.episode().output.endswith("\\boxed{3}</answer>")


@pytest.mark.parametrize("broken", ["reset", "call", "respond", "reward"])
def test_an_environment_that_throws_costs_one_call_or_one_episode(agent, broken):
    loop, desks = AgentLoop(agent), [Desk(EIGHT[0]["question"]) for _ in range(2)]
    setattr(desks[0], broken, lambda *_: 1 / 0)
    first, second = (loop.start(run_episode(loop, desk, lambda text: ask(agent, text))) for desk in desks)
    while not (first.done() and second.done()):
        loop.step()
    if broken == "call":
        assert calls(first.result())[0][2] == "failed"
    else:
        assert isinstance(first.exception(), ZeroDivisionError)
    assert second.result().reward == 1 and [desk.closed for desk in desks] == [1, 1] and not loop.cached


def test_a_cancelled_episode_frees_its_cache_and_its_environment(model):
    favour(model, {model.renderer.end_of_turn: 99})
    loop, desk, silence = AgentLoop(model), Desk("Add"), Future()
    desk.respond = lambda _: silence
    result = loop.start(run_episode(loop, desk, lambda text: replace(ask(model, text), uses_tools=False)))
    for _ in range(3):
        loop.step(patience=0)
    assert loop.cached and not result.done()
    loop.cancel(result)
    assert result.cancelled() and silence.cancelled() and desk.closed == 1 and not loop.cached
