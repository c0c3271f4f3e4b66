"""Reward functions in TRL's and verl's conventions score evaluations and audits."""

import json

import pytest

import hybridlink
from hybridlink.errors import InputError, RunStopped
from tests.support.tiny import EIGHT, write_rows

MINE = '''
import functools
from collections.abc import Callable

class Adder:
    def reset(self, **row):
        self.totals = []

    def python(self, code: str) -> int:
        """Adds the digits."""
        self.totals.append(sum(int(sign) for sign in code if sign.isdigit()))
        return self.totals[-1]

class Paid(Adder):
    def get_reward(self):
        return sum(self.totals)

def by_instance(environments: list[Adder], total: list[int], log_metric: Callable | None = None, **kwargs):
    assert isinstance(environments[0], Adder) and total != [6]
    return [-1 if env.totals == [gold] else -3 for env, gold in zip(environments, total)]

class Scaled:
    def __call__(self, completions: list[str], log_extra: Callable | None = None, **kwargs):
        return [10 * messages[0]["content"].count("<python>") for messages in completions]

by_calls = Scaled()

def _score(data_source, solution_str, ground_truth, extra_info=None, points=1):
    return {"score": points * (f"boxed{{{ground_truth}}}" in solution_str)}

compute_score = functools.partial(_score, points=100)
'''
ROWS = [{"question": row["question"], "total": int(row["answer"])} for row in EIGHT]


@pytest.fixture
def mine(tmp_path):
    (tmp_path / "mine.py").write_text(MINE)
    return tmp_path / "mine.py"


def test_an_evaluation_sums_trls_and_verls_functions_and_counts_one_that_raises_as_a_failure(trained, mine):
    rows = [row | {"data_source": "sums", "reward_model": {"ground_truth": row["total"]}} for row in ROWS[:3]]
    functions = [f"{mine}:{name}" for name in ("by_instance", "by_calls", "compute_score")]
    options = {"data": rows, "budget": 80, "environment_limits": {"processes": 1}}
    result = hybridlink.evaluate(trained, environment=f"{mine}:Adder", reward_functions=functions, **options)
    assert [record["score"] for record in result.episodes] == [109, 109, 0]
    assert (result.accuracy, result.summary["environment_failures"]) == (pytest.approx(218 / 3), 1)
    with pytest.raises(InputError, match="by_instance asks for 'environments'"):
        hybridlink.evaluate(trained, data=rows, reward_functions=functions[0])


MEETING = """
import os, pathlib, time

def callers(row):
    folder, deadline = pathlib.Path(row["folder"]), time.monotonic() + 20
    (folder / str(os.getpid())).touch()
    while len([*folder.iterdir()]) < 2 and time.monotonic() < deadline:
        time.sleep(0.01)
    return len([*folder.iterdir()])
"""


def test_an_evaluation_scores_as_many_episodes_at_once_as_the_function_has_processes(trained, tmp_path):
    (tmp_path / "meeting.py").write_text(MEETING)
    (tmp_path / "callers").mkdir()
    rows = [row | {"folder": str(tmp_path / "callers")} for row in ROWS[:4]]
    function = {"function": f"{tmp_path / 'meeting.py'}:callers", "processes": 2}
    options = {"data": rows, "budget": 5, "tools": [], "out": tmp_path / "eval"}
    result = hybridlink.evaluate(trained, reward_functions=function, **options)
    assert [record["score"] for record in result.episodes] == [2] * 4
    resumed = hybridlink.evaluate(trained, reward_functions=function | {"processes": 1}, **options)
    assert resumed.episodes == result.episodes
    with pytest.raises(InputError, match="reward_functions"):  # A call that times out has another score.
        hybridlink.evaluate(trained, reward_functions=function | {"timeout": 1}, **options)


def test_an_audit_runs_in_an_environment_and_a_failure_raises_no_mean(cli, dense, mine, tmp_path):
    command = ["audit", "--model", dense, "--data", write_rows(tmp_path / "rows.jsonl", ROWS), "--budget", 80]
    command += ["--environment", f"{mine}:Adder", "--environment-limits.processes", 1, "--out", tmp_path]
    assert "no answer, and its environment no get_reward" in cli(*command, ok=False)
    scored = hybridlink.audit(dense, data=ROWS[:2], environment=f"{mine}:Paid", swap_only=True, budget=80)
    assert scored.results["intact"]["accuracy"] == (3 + 7) / 2
    assert "failed in 8 episodes" in cli(*command, "--reward-functions", f"{mine}:by_instance")
    results = json.loads((tmp_path / "audit.json").read_text())["results"]
    assert results["removed"]["accuracy"] < results["intact"]["accuracy"] == (7 * -1 - 3) / 8


def test_an_audit_stops_if_its_reward_never_works(dense):
    def broken(completions, **kwargs):
        return [kwargs["absent"]]

    with pytest.raises(RunStopped, match=r"failed in every episode.*broken: KeyError: 'absent'"):
        hybridlink.audit(dense, data=ROWS[:2], reward_functions=broken, budget=5, tools=[])
