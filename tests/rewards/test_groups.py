"""These tests follow groups from the workers, which they play, to the learner."""

import asyncio
import threading
from dataclasses import replace

import pytest

from hybridlink.data.problems import Problem
from hybridlink.episode import Episode, Observation, Prompt, Text
from hybridlink.errors import RunStopped
from hybridlink.training.rl.losses import policy_loss
from hybridlink.training.rl.prompts import PromptStream
from rewards import groups
from rewards.groups import Scorer
from rewards.metrics import FailureWatch, reward_margin, step_metrics, validation_rewards
from rollout.distributed.orchestrator import Orchestrator, Schedule
from tests.support.tiny import rl_settings
from tools.plugins.hosted import HostedFunction

PROBLEMS = [[Problem(str(number), "Q", ("7",)) for number in range(100)]]
PLAIN = {"require_latent": False, "tool": 0}


def settings(reward=(), **changes):
    return rl_settings("model", "data", "output", reward=PLAIN | dict(reward), **{"group_size": 2} | changes)


def episode(answer=7, *calls, end="eos", version=0):
    """Build an episode with a tool call for each status in `calls`."""
    parts = [part for status in calls for part in (Text([1], "<python></python>"), result(status))]
    words = f"<think></think><answer>\\boxed{{{answer}}}</answer>"
    return Episode([Prompt([1], "Q"), *parts, Text([1], words, policy_version=version)], end)


def result(status):
    return Observation([1], "<result>no route to host</result>", "python", status)


def prompt_stream(config):
    return PromptStream(config.data, PROBLEMS, config.rules, config.group_size, config.seed)


def group(*episodes, reward=()):
    config = settings(reward)
    (request,) = prompt_stream(config).draw(1)
    scorer = Scorer(config.reward, (), policy_loss(config.learner_settings))
    return scorer.group(request, [(episode, scorer.score(request, episode)) for episode in episodes])


def test_an_episode_that_cannot_be_scored_leaves_its_group_and_is_counted(monkeypatch):
    right, wrong = episode(), episode(8)
    scored = [group(bad, wrong, right) for bad in (episode(7, "failed"), episode(end="invalid:observation_overflow"))]
    for each in scored:
        assert [sample.episode for sample in each.samples] == [wrong, right]
        assert [sample.advantage for sample in each.samples] == pytest.approx([-(0.5**0.5), 0.5**0.5], abs=1e-5)
    scored.append(group(episode(7, "failed"), right))
    monkeypatch.setattr(groups, "reward", lambda *_: 1 / 0)
    scored.append(group(right, right))
    metrics = step_metrics(scored, step=1)
    names = ("dropped_groups", "zero_variance_groups", "tool_failures", "overflows", "reward_failures")
    assert [metrics[name] for name in names] == [1, 1, 2, 1, 2]
    assert (metrics["reward"], metrics["accuracy"]) == pytest.approx((3 / 10, 3 / 10))


def rewarded(*rewards):
    """Build a group with these environment rewards, where None is an environment that failed."""
    failed = replace(episode(), failure="get_reward: KeyError")
    return [group(*(failed if reward is None else replace(episode(), reward=reward) for reward in rewards))]


def test_a_failure_raises_no_mean_and_wins_no_validation_even_if_rewards_are_negative():
    assert step_metrics(rewarded(1, None), 1)["reward"] == 0.5
    assert step_metrics(rewarded(-1, -4, None), 1)["reward"] == -3
    honest = validation_rewards(rewarded(-1, -5), [])
    assert validation_rewards(rewarded(-1, None), [honest])["eval_reward"] == honest["eval_reward"] == -3
    flattered, better = validation_rewards(rewarded(-1, None), []), validation_rewards(rewarded(-0.5, -5), [])
    assert better["eval_reward"] + reward_margin(flattered, better, 2) > flattered["eval_reward"] == -1


def test_the_cost_reward_counts_kv_positions_so_drafts_earn_nothing():
    plain = Episode([Prompt([1], "Q"), replace(episode().segments[1], ids=[1] * 8)], "eos")
    drafted = Episode([plain.segments[0], replace(plain.segments[1], drafted=6)], "eos")
    scored = group(plain, drafted, reward={"cost": {}})
    assert [reward.total for reward in scored.rewards] == [1.5, 1.5]
    metrics = step_metrics([scored], 1)
    assert (metrics["forward_passes"], metrics["kv_positions"], metrics["merged_tokens"]) == (5, 8, 0)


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

    def __init__(self, equal=(), error=None):
        self.equal, self.error, self.version, self.futures = equal, error, 0, []

    def __call__(self, requests, temperature):
        futures = [[asyncio.Future() for _ in request.seeds] for request in requests]
        for request, (first, *others) in zip(requests, futures, strict=True):
            first.set_exception(self.error) if self.error else first.set_result(episode(version=self.version))
            for other in others:
                other.set_result(episode(7 if request.problem.id in self.equal else 8, version=self.version))
        self.futures += futures
        return futures


@pytest.fixture
def queue(request):
    def queue(config, roll_out, drawn=0, stop=None):
        functions = [HostedFunction(term.function, term.timeout, term.processes) for term in config.reward.functions]
        scorer = Scorer(config.reward, functions, policy_loss(config.learner_settings))
        schedule = Schedule(config.steps, config.prompts_per_step, config.refill, config.rollout.max_staleness, 1)
        prompts = prompt_stream(config)
        prompts.draw(drawn)
        orchestrator = Orchestrator(schedule, prompts, roll_out, scorer, stop or threading.Event())
        request.addfinalizer(orchestrator.close)
        return orchestrator

    return queue


def run(queue, workers, steps):
    """Return the problems and the highest staleness of each step."""
    taken = []
    for step in steps:
        workers.version = step - 1
        groups, _ = queue.take_step(step)
        taken.append(([group.request.problem.id for group in groups], step_metrics(groups, step)["max_staleness"]))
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
    assert (
        0 < max(staleness) <= limit and (refill or max(staleness) == limit) and len(ahead.futures) > first.prompts_taken
    )
    after, _ = run(queue(config, resumed, first.prompts_taken), resumed, range(5, 7))
    assert before + after == expected
    assert first.prompts_taken + len(resumed.futures) == len(on_policy.futures)  # No prompt starts in vain.


def own_reward(folder, source, **more):
    (folder / "mine.py").write_text(source)
    return {"functions": [{"function": f"{folder / 'mine.py'}:mine", **more}]}


def test_rewards_run_side_by_side(queue, tmp_path):
    source = f"""
import os, time
def mine(score):
    open({str(tmp_path)!r} + f"/{{os.getpid()}}.pid", "w").close()
    while sum(name.endswith(".pid") for name in os.listdir({str(tmp_path)!r})) < 2:  # Wait for the other.
        time.sleep(0.01)
    return score
"""
    config = settings(own_reward(tmp_path, source, timeout=120), prompts_per_step=1)
    (scored,), seconds = queue(config, Workers()).take_step(1)
    assert [reward.own["mine"].reward for reward in scored.rewards] == [1, 0] and seconds["reward_seconds"] > 0
    assert [record["reward_functions"] for record in scored.records(scored.episodes)] == [{"mine": 1}, {"mine": 0}]


def test_a_reward_past_its_deadline_is_left_out(queue, tmp_path):
    reward = own_reward(tmp_path, "import time\ndef mine(): time.sleep(3); return 1", processes=1) | {"deadline": 0.2}
    (late,), _ = queue(settings(reward, prompts_per_step=1), Workers()).take_step(1)
    assert not late.scored and ["reward.deadline" in reason.cause for reason in late.unscored] == [True, True]


def test_a_scorer_that_cannot_start_stops_the_run(queue, monkeypatch):
    def cannot_start(*_):
        raise RunStopped("Math-Verify did not start")

    monkeypatch.setattr(groups, "reward", cannot_start)
    with pytest.raises(RunStopped, match="Math-Verify"):
        queue(settings(), Workers()).take_step(1)


def test_a_wait_ends_with_the_workers_error_or_on_request(queue):
    with pytest.raises(RunStopped, match="keeps dying"):
        queue(settings(), Workers(error=RunStopped("keeps dying"))).take_step(1)
    stop = threading.Event()

    def never(requests, temperature):
        stop.set()
        return [[asyncio.Future()] for _ in requests]

    with pytest.raises(RunStopped, match="on request"):
        queue(settings(), never, stop=stop).take_step(1)
