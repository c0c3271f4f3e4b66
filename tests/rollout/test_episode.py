"""`AsyncEngine` only generates, and `run_episode` drives environments."""

import asyncio
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

from hybridlink.config.generation import EngineSettings, Rules, Sampling
from hybridlink.episode import Prompt, Text
from hybridlink.model.checkpoint import load_model
from rollout.envs.base import CallDeferred, Environment, ToolEnvironment
from rollout.episode import generate, make_request, run_episode, run_turn
from rollout.loading import make_engine
from tests.support.tiny import EIGHT, Adder, assert_same_episode, calls, favour
from tests.support.uncached import assert_equals_uncached


@pytest.fixture(scope="module")
def agent(trained):
    return load_model(trained, "cpu")


def ask(model, question, sampling=Sampling(), seed=0):  # noqa: B008
    return make_request(model, question, Rules(budget=100), sampling, seed)


class Desk(Environment):
    """This environment records the calls that it gets, and answers replies from a script."""

    def __init__(self, opening, *messages, tools=("python",)):
        self.opening, self.messages, self.tools = opening, list(messages), tools
        self.seen, self.replies, self.closed = [], [], 0

    async def reset(self):
        return self.opening

    async def call(self, call):
        self.seen.append(call.argument)
        return Adder()(call.argument)

    async def respond(self, turn):
        self.replies.append(turn.output)
        return self.messages.pop(0) if self.messages else None

    async def reward(self, episode):
        return float(len(self.replies))

    def close(self):
        self.closed += 1


def at_desk(engine, desk, **options):
    return run_episode(engine, desk, lambda text: ask(engine.model, text), **options)


def test_each_episode_acts_on_its_own_environment(agent):
    engine, desks = make_engine(agent), [Desk(row["question"]) for row in EIGHT]
    episodes = engine.gather(at_desk(engine, desk) for desk in desks)
    for episode, desk, row in zip(episodes, desks, EIGHT, strict=True):
        assert desk.seen == ["print({}+{})".format(*filter(str.isdigit, row["question"]))] and desk.closed == 1
        assert calls(episode) == [("python", f"<result>{row['answer']}</result>", "ok")] and episode.reward == 1
    assert not engine.core.cached


@pytest.mark.parametrize(("max_replies", "turns", "end"), [(30, 3, "eos"), (2, 2, "max_turns")])
def test_a_conversation_runs_on_one_cache_and_replays_as_it_was_sampled(model, max_replies, turns, end):
    renderer = model.renderer
    favour(model, {renderer.think: 40, renderer.latent: 21, renderer.end_latent: 60, renderer.end_of_turn: 20})
    engine, desk = make_engine(model), Desk("Add", "And then?", "Plan", tools=())
    sampling = Sampling(temperature=1)
    episode = engine.run(run_episode(engine, desk, lambda text: ask(model, text, sampling, 1), max_replies))
    assert [prompt.text for prompt in episode.of_type(Prompt)] == ["Add", "And then?", "Plan"][:turns]
    assert (episode.end, episode.reward, desk.replies) == (end, turns, [turn.output for turn in episode.turns()])
    assert episode.latent_steps and engine.core.positions_computed == episode.length - 1 and not engine.core.cached
    assert model.replay(model.lay_out([episode]), 1).tolist() == pytest.approx(episode.logprobs, abs=2e-4)
    assert_equals_uncached(model, episode)


def test_requests_that_start_together_share_the_first_batch_in_order(model):
    engine, seeds = make_engine(model, EngineSettings(max_batch=2)), []

    def look(_):
        if engine.core.batches_computed and not seeds:
            seeds.extend(sequence.request.seed for sequence in engine.core.active)

    requests = (ask(model, "Add", seed=seed) for seed in range(6))
    engine.gather(run_episode(engine, Environment(), request, on_step=look) for request in requests)
    assert seeds == [0, 1, 2, 3]


def test_a_deferred_call_ends_the_turn_and_keeps_its_cache(agent):
    class Client(Environment):
        tools = ("python",)

        async def call(self, call):
            raise CallDeferred

    engine = make_engine(agent)

    async def turn():
        sequence = engine.add(ask(agent, EIGHT[0]["question"]), Client.tools, keep=True)
        await run_turn(engine, Client(), sequence)
        return sequence

    sequence = engine.run(turn())
    assert sequence.end is None and sequence.call.argument == "print(1+2)" and sequence in engine.core.cached


@pytest.mark.parametrize("broken", ["reset", "call", "respond", "reward"])
def test_an_environment_that_throws_costs_one_call_or_one_episode(agent, broken):
    engine, desks = make_engine(agent), [Desk(EIGHT[0]["question"]) for _ in range(2)]
    setattr(desks[0], broken, lambda *_: 1 / 0)
    finished = {}
    if broken == "call":
        finished.update(engine.as_completed(at_desk(engine, desk) for desk in desks))
        assert calls(finished[0])[0][2] == "failed"
    else:
        with pytest.raises(ZeroDivisionError):
            finished.update(engine.as_completed(at_desk(engine, desk) for desk in desks))
    assert finished[1].reward == 1 and [desk.closed for desk in desks] == [1, 1] and not engine.core.cached


@pytest.mark.parametrize("stuck", ["call", "respond"])
def test_a_reader_that_leaves_frees_the_caches_and_the_environments(agent, stuck):
    engine, desks = make_engine(agent), [Desk(EIGHT[0]["question"]) for _ in range(2)]
    setattr(desks[0], stuck, lambda _: asyncio.Event().wait())
    results = engine.as_completed(at_desk(engine, desk) for desk in desks)
    assert next(results)[0] == 1 and engine.core.cached
    results.close()
    assert desks[0].closed == 1 and not engine.core.cached and not engine.core.active


def test_an_interrupt_in_a_forward_pass_leaves_the_engine_usable(agent):
    engine, request = make_engine(agent), ask(agent, EIGHT[0]["question"])

    def interrupt(*_):
        hook.remove()
        raise KeyboardInterrupt

    hook = agent.backbone.model.norm.register_forward_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        generate(engine, [request], [Adder()])
    assert not engine.core.active
    assert generate(engine, [request], [Adder()])[0].output.endswith("\\boxed{3}</answer>")


def test_notebooks_other_loops_and_threads_get_the_same_episode_and_the_engine_is_freed(agent):
    engine, request = make_engine(agent), ask(agent, EIGHT[1]["question"])
    (expected,), before = generate(engine, [request], [Adder()]), set(threading.enumerate())

    async def notebook(engine):
        awaited = await engine.call(run_episode(engine, ToolEnvironment([Adder()]), request))
        return [awaited, *generate(engine, [request], [Adder()])]

    with ThreadPoolExecutor(2) as threads:
        episodes = [first for (first,) in threads.map(generate, [engine] * 2, [[request]] * 2, [[Adder()]] * 2)]
    for episode in [*episodes, *asyncio.run(notebook(engine))]:
        assert_same_episode(episode, expected)
    (thread,) = (thread for thread in set(threading.enumerate()) - before if thread.name == "engine")
    core = weakref.ref(engine.core)
    del engine
    gc.collect()
    thread.join(60)
    assert core() is None and not thread.is_alive()


def test_a_paused_engine_stands_still_and_segments_know_the_policy_that_began_them(agent):
    engine = make_engine(agent)

    class Updating(Desk):
        async def call(self, call):
            engine.pause()
            self.update = asyncio.create_task(update())
            return await super().call(call)

    async def update():
        passes = engine.core.batches_computed
        for _ in range(10):
            await asyncio.sleep(0)
        engine.resume(policy_version=1 + engine.core.batches_computed - passes)

    episode = engine.run(at_desk(engine, Updating(EIGHT[0]["question"])))
    versions = [text.policy_version for text in episode.of_type(Text)]
    assert versions == sorted(versions) and set(versions) == {0, 1}
