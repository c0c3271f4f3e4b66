"""These tests stop, resume and extend RL runs, with a real learner and worker in this process."""

import os
import shutil
import signal

import pytest
from safetensors.torch import load_file

from hybridlink.config.loader import read_config
from hybridlink.errors import InputError, RunStopped
from hybridlink.model.checkpoint import load_model
from rewards import groups
from rollout.distributed import cluster
from tests.support import in_process
from tests.support.in_process import InProcessCluster
from tests.support.tiny import assert_same_training, read_lines, rl_settings
from train_rl import train


@pytest.fixture(scope="module", autouse=True)
def without_ray():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cluster, "connect", in_process.connect)
        yield


@pytest.fixture(scope="module")
def straight(trained, eight, tmp_path_factory, without_ray):
    output = tmp_path_factory.mktemp("straight")
    train(rl_settings(trained, eight, output, steps=3))
    return output


@pytest.fixture
def run(trained, eight, tmp_path):
    def run(**changes):
        train(rl_settings(trained, eight, tmp_path / "run", **{"steps": 3} | changes))
        return read_lines(run.path / "metrics.jsonl")

    run.path = tmp_path / "run"
    return run


@pytest.fixture
def before(monkeypatch):
    """Have `action` happen just before a method of the cluster is called for the `number`th time."""

    def before(name, number, action):
        method, calls = getattr(InProcessCluster, name), []

        def wrapped(*arguments):
            calls.append(1)
            if len(calls) == number:
                action()
            return method(*arguments)

        monkeypatch.setattr(InProcessCluster, name, wrapped)

    return before


class Killed(BaseException):
    """No handler sees this, as none sees the end of a process."""


def terminate():
    os.kill(os.getpid(), signal.SIGTERM)


def terminate_and_fail():
    terminate()
    raise RuntimeError("the signal has ended vLLM's workers too")


def checkpoints(folder):
    return sorted(path.name for path in (folder / "checkpoints").glob("*"))


@pytest.mark.parametrize(
    ("phase", "number", "action"), [("roll_out", 3, terminate), ("sync_weights", 2, terminate_and_fail)]
)
def test_sigterm_saves_the_steps_that_are_done(run, straight, trained, before, phase, number, action):
    before(phase, number, action)
    with pytest.raises(RunStopped, match="on request after step 2"):
        run()
    assert checkpoints(run.path) == ["step-2"]
    run()
    assert_same_training(run.path, straight, trained)


def test_a_run_out_of_memory_keeps_its_steps_and_resumes_with_smaller_sizes(run, straight, trained, before):
    def out_of_memory():
        raise MemoryError

    before("roll_out", 3, out_of_memory)
    with pytest.raises(MemoryError):
        run()
    assert checkpoints(run.path) == ["step-2"]
    engine = {"max_batch": 3, "cache_tokens": 2000, "prefill_chunk": 16}
    run(micro_batch_tokens=100, rollout={"engine": engine, "workers": 2, "vllm": {"gpu_memory_utilization": 0.2}})
    assert_same_training(run.path, straight, trained)


def test_more_steps_extend_a_finished_run_with_its_optimizer(run, straight, trained):
    first = run(steps=2)
    assert run(steps=2) == first == run()[:2]
    assert_same_training(run.path, straight, trained)
    assert load_model(run.path).agent_config.recipe[-1]["steps"] == 3
    with pytest.raises(InputError, match="has done 3 already"):
        run(steps=2)
    shutil.rmtree(run.path / "checkpoints")
    with pytest.raises(InputError, match=r"cannot be extended.*--model"):
        run(steps=4)
    assert len(read_lines(run.path / "metrics.jsonl")) == 3


def test_the_starting_model_is_validated_under_the_runs_rules_and_can_stay_the_best(run, eight, trained):
    start, worse = run(steps=1, lr=0.1, validation={"data": str(eight)})
    assert (start["step"], start["eval_accuracy"], worse["step"]) == (0, 1, 1) and worse["eval_accuracy"] < 1
    best, before = (load_file(folder / "model.safetensors") for folder in (run.path / "best", trained))
    assert all(best[name].equal(value) for name, value in before.items())
    rules = read_config(run.path / "config.yaml")["validation"]["rules"]
    assert (rules["budget"], rules["max_context"], rules["max_tool_calls"]) == (90, 256, 3)


def test_a_validation_that_fails_loses_no_step_and_is_done_on_resuming(run, eight, before):
    def die():
        raise Killed

    validation = {"data": {"path": str(eight), "limit": 1}, "every": 2}
    before("heldout_loss", 2, die)
    with pytest.raises(Killed):
        run(validation=validation)
    assert checkpoints(run.path) == ["step-2"]
    rows = run(validation=validation)
    assert [(row["step"], "reward" in row, "eval_loss" in row) for row in rows] == [
        (0, False, True),
        (1, True, False),
        (2, True, True),
        (3, True, True),
    ]


def test_a_reward_that_always_fails_stops_the_run_with_its_cause(run, tmp_path):
    (tmp_path / "mine.py").write_text("def mine(output): raise KeyError('no such grader')")
    with pytest.raises(RunStopped, match=r"no episode could be scored in 3 step.*no such grader"):
        run(steps=50, prompts_per_step=1, reward={"functions": f"{tmp_path / 'mine.py'}:mine"})
    assert not (run.path / "final").exists()
    assert run(steps=1)[0]["updates"]  # Nothing was saved, so it can start again without that reward.


def test_a_run_that_fails_before_its_first_update_does_not_keep_its_starting_model(run, eight, before):
    before("roll_out", 2, lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        run(validation={"data": {"path": str(eight), "limit": 1}})
    assert [row["step"] for row in run(steps=1, lr=1e-5)] == [1]


def test_samples_are_whole_episodes_with_their_thoughts(run):
    run(steps=1, temperature=0.01)
    sample = read_lines(run.path / "samples.jsonl")[0]
    assert [message["role"] for message in sample["messages"]][-4:] == ["user", "assistant", "tool", "assistant"]
    assert sample["thoughts"] == [" add {} plus {}".format(*filter(str.isdigit, sample["question"])), " check it again"]


def test_a_run_that_made_no_update_says_so(run, logged):
    run(steps=1)
    assert "made no update" not in logged.text
    shutil.rmtree(run.path)
    run(steps=1, temperature=0.01)
    assert "made no update" in logged.text


def test_a_broken_math_verify_is_found_before_anything_starts(run, monkeypatch):
    monkeypatch.setattr(groups, "score", lambda *_: 0.0)
    with pytest.raises(RunStopped, match="Math-Verify"):
        run()
    assert not run.path.exists()


def test_the_agents_defaults_of_the_reward_apply(run):
    (row,) = run(steps=1, temperature=0.01)
    assert row["reward"] == pytest.approx(1.1)  # That includes the bonus for using the agent's tool.


def test_stale_episodes_are_counted_and_their_gap_is_measured(run):
    rows = run(steps=4, lr=3e-4, rollout={"max_staleness": 2})
    assert [row["max_staleness"] for row in rows] == [0, 1, 2, 2]
    assert rows[0]["logprob_gap"] < 1e-5 < min(row["logprob_gap"] for row in rows[1:])
    phases = {f"{phase}_seconds" for phase in ("rollout", "reward", "wait", "update", "sync")}
    assert all(row[key] > 0 for row in rows for key in phases)
