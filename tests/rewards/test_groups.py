"""Groups on their way from the workers to the learner. A test plays the workers, by ending episodes when it likes."""

import threading
from concurrent.futures import Future

import pytest

from hybridlink.data.problems import Problem
from hybridlink.episode import Episode, Observation, Prompt, Text
from hybridlink.errors import RunStopped
from hybridlink.training.rl.losses import policy_loss
from hybridlink.training.rl.prompts import PromptStream
from rewards import groups
from rewards.group_queue import GroupQueue
from rewards.groups import FailureWatch, make_group, score_episode, step_metrics
from rewards.pool import RewardPool
from tests.support.tiny import rl_settings
from tools.plugins.hosted import HostedFunction

PROBLEMS = [[Problem(str(number), "Q", ("7",)) for number in range(100)]]
PLAIN = {"require_latent": False, "tool": 0}


def settings(reward=(), **changes):
    return rl_settings("model", "data", "output", reward=PLAIN | dict(reward), **{"group_size": 2} | changes)


def episode(answer=7, *calls, end="eos", version=0):
    """With a tool call for each status in `calls`."""
    parts = [part for status in calls for part in (Text([1], "<python></python>"), result(status))]
    words = f"<think></think><answer>\\boxed{{{answer}}}</answer>"
    return Episode([Prompt([1], "Q"), *parts, Text([1], words, policy_version=version)], end)


def result(status):
    return Observation([1], "<result>no route to host</result>", "python", status)


def group(*episodes):
    config = settings()
    (request,) = PromptStream(config, PROBLEMS).draw(1)
    outcomes = [score_episode(request, one, config.reward) for one in episodes]
    return make_group(request, list(episodes), outcomes, config.reward, policy_loss(config))


def test_an_episode_that_cannot_be_scored_leaves_its_group_and_is_counted(monkeypatch):
    right, wrong = episode(), episode(8)
    scored = [group(bad, wrong, right) for bad in (episode(7, "failed"), episode(end="invalid:observation_overflow"))]
    for one in scored:
        assert [sample.episode for sample in one.samples] == [wrong, right]
        assert [sample.advantage for sample in one.samples] == pytest.approx([-(0.5**0.5), 0.5**0.5], abs=1e-5)
    scored.append(group(episode(7, "failed"), right))
    monkeypatch.setattr(groups, "reward", lambda *_: 1 / 0)
    scored.append(group(right, right))
    metrics = step_metrics(scored, step=1)
    names = ("dropped_groups", "zero_variance_groups", "tool_failures", "overflows", "reward_failures")
    assert [metrics[name] for name in names] == [1, 1, 2, 1, 2]
    assert (metrics["reward"], metrics["accuracy"]) == pytest.approx((3 / 5, 3 / 5))


def test_staleness_counts_from_an_episodes_oldest_segment():
    metrics = step_metrics([group(episode(version=4), episode(7, "ok", version=4))], step=5)
    assert (metrics["staleness"], metrics["max_staleness"]) == (2, 4)


def test_a_run_stops_after_three_steps_in_a_row_without_a_working_call():
    broken = [group(episode(7, "failed"), episode(7, "error"), episode(8))]
    watch = FailureWatch(steps=100)
    for step in (broken, broken, [group(episode(7, "failed"), episode(7, "ok"))], broken, broken):
        watch.check(step, 1)
    with pytest.raises(RunStopped, match=r"no tool call worked in 3 step.*python tool failed: no route to host"):
        watch.check(broken, 1)


def test_a_short_run_in_which_nothing_is_scored_stops_too():
    with pytest.raises(RunStopped, match=r"no episode could be scored in 1 step.*rules\.max_context"):
        FailureWatch(steps=1).check([group(episode(end="invalid:prompt_overflow"))], 1)


class Workers:
    """A group's first episode is right, and so is the other if its problem is in `equal`."""

    def __init__(self, equal=(), held=False):
        self.equal, self.held, self.version = equal, held, 0
        self.futures, self.started = [], threading.Event()

    def __call__(self, requests, temperature):
        futures = [[Future() for _ in request.seeds] for request in requests]
        for request, (first, *others) in zip(requests, futures, strict=True):
            if not self.held:
                first.set_result(episode(version=self.version))
                for other in others:
                    other.set_result(episode(7 if request.problem.id in self.equal else 8, version=self.version))
        self.futures += futures
        self.started.set()
        return futures

    def soon(self, action):
        """In another thread, once the queue has waited for a while."""
        threading.Thread(target=lambda: self.started.wait(60) and threading.Timer(0.1, action).start()).start()


@pytest.fixture
def queue(request):
    def queue(config, workers, drawn=0, stop=None):
        functions = [HostedFunction(one.function, one.timeout, one.processes) for one in config.reward.functions]
        rewards = RewardPool(config.reward, functions, policy_loss(config))
        request.addfinalizer(rewards.close)
        return GroupQueue(config, PromptStream(config, PROBLEMS, drawn), workers, rewards, stop or threading.Event())

    return queue


def run(queue, workers, steps):
    """The problems and the highest staleness of each step."""
    taken = []
    for step in steps:
        workers.version = step - 1
        groups, _ = queue.take_step(step)
        taken.append(([one.request.problem.id for one in groups], step_metrics(groups, step)["max_staleness"]))
    return [problems for problems, _ in taken], [staleness for _, staleness in taken]


@pytest.mark.parametrize("refill", [0, 2])
@pytest.mark.parametrize("limit", [1, 3])
def test_steps_get_the_same_prompts_at_any_staleness_and_across_a_resume(queue, limit, refill):
    equal = {str(number) for number in range(0, 100, 3)}
    sizes = {"steps": 6, "refill": refill}
    on_policy, ahead, resumed = Workers(equal), Workers(equal), Workers(equal)
    expected, fresh = run(queue(settings(**sizes), on_policy), on_policy, range(1, 7))
    assert fresh == [0] * 6 and len(on_policy.futures) == sum(map(len, expected)) and (refill or len(expected[0]) == 3)

    config = settings(**sizes, rollout={"max_staleness": limit})
    first = queue(config, ahead)
    before, staleness = run(first, ahead, range(1, 5))
    assert 0 < max(staleness) <= limit and (refill or max(staleness) == limit) and len(ahead.futures) > first.taken
    after, _ = run(queue(config, resumed, first.taken), resumed, range(5, 7))
    assert before + after == expected
    assert first.taken + len(resumed.futures) == len(on_policy.futures)  # nothing is started that no step will use


def test_rollout_seconds_cover_the_time_before_the_learner_asked(queue):
    workers = Workers(held=True)
    waiting = queue(settings(steps=2, prompts_per_step=1, rollout={"overlap": True, "colocate": False}), workers)
    workers.soon(lambda: [one.set_result(episode()) for one in workers.futures[0]])
    waiting.take_step(1)
    for future in workers.futures[1]:
        future.set_result(episode())
    assert waiting.take_step(2)[1]["rollout_seconds"] > 0.05


def own_reward(folder, source, **more):
    (folder / "mine.py").write_text(source)
    return {"functions": [{"function": f"{folder / 'mine.py'}:mine", **more}]}


def test_rewards_run_side_by_side(queue, tmp_path):
    source = f"""
import os, time
def mine(score):
    open({str(tmp_path)!r} + f"/{{os.getpid()}}.pid", "w").close()
    while sum(name.endswith(".pid") for name in os.listdir({str(tmp_path)!r})) < 2:  # until the other has begun
        time.sleep(0.01)
    return score
"""
    config = settings(own_reward(tmp_path, source, timeout=120), prompts_per_step=1)
    (scored,), seconds = queue(config, Workers()).take_step(1)
    assert [one.own for one in scored.rewards] == [{"mine": 1}, {"mine": 0}] and seconds["reward_seconds"] > 0


def test_a_reward_past_its_deadline_is_left_out(queue, tmp_path):
    reward = own_reward(tmp_path, "import time\ndef mine(): time.sleep(3); return 1", processes=1) | {"deadline": 0.2}
    (late,), _ = queue(settings(reward, prompts_per_step=1), Workers()).take_step(1)
    assert not late.scored and ["reward.deadline" in one.cause for one in late.unscored] == [True, True]


def test_a_scorer_that_cannot_start_stops_the_run(queue, monkeypatch):
    def cannot_start(*_):
        raise RunStopped("Math-Verify did not start")

    monkeypatch.setattr(groups, "reward", cannot_start)
    with pytest.raises(RunStopped, match="Math-Verify"):
        queue(settings(), Workers()).take_step(1)


def test_a_wait_ends_with_the_workers_error_or_on_request(queue):
    workers, stop = Workers(held=True), threading.Event()
    workers.soon(lambda: workers.futures[0][0].set_exception(RunStopped("keeps dying")))
    with pytest.raises(RunStopped, match="keeps dying"):
        queue(settings(), workers).take_step(1)
    threading.Timer(0.05, stop.set).start()
    with pytest.raises(RunStopped, match="on request"):
        queue(settings(), workers, stop=stop).take_step(1)
