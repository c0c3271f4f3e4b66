"""These tests run `rl`, `eval` and `inspect` in an environment, and on conversations."""

import gc
import io
import json
import shutil
from collections import Counter
from contextlib import closing

import psutil
import pytest

from hybridlink import Agent
from hybridlink.config.generation import Rules
from hybridlink.episode import Prompt
from hybridlink.errors import InputError, RunStopped
from hybridlink.model.checkpoint import load_description, load_model
from rewards.metrics import FailureWatch
from rollout.distributed import cluster
from tests.support import environments as classes
from tests.support import in_process
from tests.support.openenv import serve
from tests.support.tiny import EIGHT, SHARED, left_over, make_base, read_lines, rl_settings, write_rows
from train_rl import train

LEDGER = f"{classes.__file__}:Ledger"
QUESTIONS = [{"prompt": row["question"]} for row in EIGHT]
POLITE = """
def mine(messages, Goal, row, output):
    assert row["Goal"] == Goal and [said["role"] for said in messages[:4]] == ["system", "user", "assistant", "user"]
    assert messages[4]["role"] == "assistant"
    return Goal - len(output) / 1000
"""


@pytest.fixture
def run(trained, tmp_path, monkeypatch):
    monkeypatch.setattr(cluster, "connect", in_process.connect)

    def run(rows, **changes):
        data = write_rows(tmp_path / "rows.jsonl", rows) if isinstance(rows, list) else rows
        train(rl_settings(trained, data, tmp_path / "run", **{"steps": 1} | changes))
        return read_lines(tmp_path / "run" / "metrics.jsonl")

    return run


def test_rl_trains_on_the_environments_reward_and_resumes_only_with_the_same_file(run, tmp_path):
    file = shutil.copy(classes.__file__, tmp_path / "mine.py")
    rows = [row | {"environment": "ledger"} for row in QUESTIONS[:2]] + [QUESTIONS[2] | {"environment": "broken"}]
    rows[2]["fault"] = "exit"
    settings = {"environment": {"ledger": f"{file}:Ledger", "broken": f"{file}:Talk"}, "temperature": 0.01}
    settings |= {"environment_limits": {"processes": 1}, "validation": {"data": str(tmp_path / "rows.jsonl")}}
    start, row = run(rows, **settings)
    assert (start["step"], row["environment_failures"], row["dropped_groups"], row["eval_unscored"]) == (0, 4, 1, 1)
    assert [row[key] for key in ("reward", "accuracy", "eval_reward", "eval_accuracy")] == pytest.approx([10 / 3] * 4)
    assert json.loads((tmp_path / "run/best/validation.json").read_text())["reward"] == pytest.approx(10 / 3)
    agent_config = load_model(tmp_path / "run").agent_config
    assert agent_config.recipe[-1]["environment"] == {"ledger": "mine.py:Ledger", "broken": "mine.py:Talk"}
    assert agent_config.tools == ("python",)
    file.write_text(file.read_text() + "# edited")
    with pytest.raises(InputError, match=r"mine\.py has changed"):
        run(rows, steps=2, **settings)


def test_a_reward_function_gets_the_transcript_and_any_column_and_chooses_best(run, tmp_path):
    (tmp_path / "mine.py").write_text(POLITE)
    turns = [("system", "Be brief."), ("user", "Hi"), ("assistant", "Hello."), ("user", "What is 1 plus 2?")]
    rows = [{"prompt": [{"role": role, "content": text} for role, text in turns], "Goal": 5}]
    settings = {"reward": {"functions": f"{tmp_path}/mine.py:mine", "format": 0}, "prompts_per_step": 1}
    validation = {"data": str(tmp_path / "rows.jsonl"), "every": 1, "rules": {"budget": 90}}
    metrics = run(rows, steps=3, lr=3e-3, validation=validation, **settings)
    assert all(4 < row["reward"] < 5 and row["updates"] and not row["eval_accuracy"] for row in metrics[1:])
    assert metrics[1]["logprob_gap"] < 1e-4 and len({row["eval_reward"] for row in metrics}) > 1
    best = json.loads((tmp_path / "run/best/validation.json").read_text())
    assert best["reward"] == max(row["eval_reward"] for row in metrics)
    with pytest.raises(InputError, match=r"asks for 'Goal'; did you mean 'goal'"):
        run([{"prompt": "Hi", "goal": 1}], **settings)


BROUGHT = """
def by_column(prompts, completions, completion_ids, level: list[int], **kwargs):
    assert prompts[0][-1]["role"] == "user" and len(completion_ids[0]) > 5
    return [n * ("boxed{3}" in said[0]["content"]) for n, said in zip(level, completions)]

def not_applicable(completions, **kwargs):
    return [None for _ in completions]

def by_instance(environments, **kwargs):
    return [10 * env.book.execute("select count(*) from entries").fetchone()[0] for env in environments]

def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    return {"score": 7.0 * (f"boxed{{{ground_truth}}}" in solution_str and data_source == "sums"), "more": 1}
"""


def test_trls_and_verls_reward_functions_run_unchanged(run, tmp_path):
    (tmp_path / "mine.py").write_text(BROUGHT)
    expected = {"by_column": 2, "not_applicable": 0, "by_instance": 10, "compute_score": 7}
    functions = [{"function": f"{tmp_path}/mine.py:{name}", "processes": 1} for name in expected]
    row = {"prompt": [{"role": "user", "content": EIGHT[0]["question"]}], "level": 2, "data_source": "sums"}
    rows, settings = [row | {"reward_model": {"ground_truth": "3"}}], {"reward": {"functions": functions}}
    with pytest.raises(InputError, match="by_instance asks for 'environments'"):
        run(rows, reward={"functions": functions[2]})
    (metrics,) = run(rows, environment=LEDGER, prompts_per_step=1, temperature=0.01, **settings)
    assert {name: metrics[f"reward_of_{name}"] for name in expected} == expected and metrics["reward"] == 3 + 19


CURRICULA = """
async def early(completions, trainer_state, log_metric, **kwargs):
    log_metric("reward", trainer_state.global_step + 1)
    log_metric("reward", value=trainer_state.global_step + 3)
    log_metric("undefined", float("nan"))
    kwargs["log_extra"]("said", completions)
    return [1 - trainer_state.global_step / trainer_state.max_steps]

def late(environments, **kwargs):
    kwargs["log_metric"]("steps", kwargs["trainer_state"].max_steps)
    return [kwargs["trainer_state"].global_step]
"""


def test_trls_functions_see_the_trainers_step_also_after_resuming_and_can_log(run, tmp_path):
    (tmp_path / "mine.py").write_text(CURRICULA)
    functions = [{"function": f"{tmp_path}/mine.py:{name}", "processes": 1} for name in ("early", "late")]
    settings = {"environment": LEDGER, "prompts_per_step": 1, "temperature": 0.01, "reward": {"functions": functions}}
    run(QUESTIONS[:1], steps=2, **settings)
    rows = run(QUESTIONS[:1], steps=4, **settings)
    assert [row["reward_of_early"] for row in rows] == [1, 0.5, 0.5, 0.25]
    assert [row["reward_of_late"] for row in rows] == [0, 1, 2, 3]
    assert [(row["logged_reward"], row["logged_steps"]) for row in rows] == [(2, 2), (3, 2), (4, 4), (5, 4)]
    assert "logged_undefined" not in rows[0]
    assert all("boxed{3}" in sample["logged"]["said"] for sample in read_lines(tmp_path / "run" / "samples.jsonl"))


def test_an_environment_works_in_the_agent_in_chat_and_in_ask(trained, cli, monkeypatch, caplog):
    agent = Agent.from_pretrained(trained, environment=classes.Talk, environment_limits={"processes": 1})
    first, second = (row["question"] for row in EIGHT[:2])
    episode = agent.run("", row={"opening": first, "script": [second]})
    assert [turn.segments[0].text for turn in episode.turns()] == [first, second] and episode.reward == 2
    assert agent.chat(row={"opening": first[4:]}).send(first[:4]).answer == "3"
    gc.collect()  # That conversation was dropped without `close`, which must still end its session cleanly.
    assert "destroyed but it is pending" not in caplog.text
    with closing(agent.chat(row={"fault": "exit"})) as broken, pytest.raises(RunStopped, match="failed in python"):
        broken.send(first)
    monkeypatch.setattr("sys.stdin", io.StringIO(first[:4] + "\n"))
    options = ["--model", trained, "--environment", LEDGER, "--row"]
    assert "<result>3</result>" in cli("chat", *options, json.dumps({"opening": first[4:]}))
    assert "<result>7</result>" in cli("ask", second[:4], *options, json.dumps({"opening": second[4:]}))


def test_thinking_that_is_turned_off_stays_off_in_every_turn(trained, cli):
    agent = Agent.from_pretrained(trained, environment=classes.Talk, environment_limits={"processes": 1})
    rules = Rules(chat_template_kwargs={"enable_thinking": False}, budget=60)
    question, tokenizer = EIGHT[0]["question"], load_description(trained)[1]
    with closing(agent.chat(rules=rules)) as conversation:
        conversation.send(question)
        chatted = conversation.send(question)
    scripted = agent.run(question, rules=rules, row={"script": [question]})
    for episode in chatted, scripted:
        prompts = [tokenizer.decode(prompt.ids) for prompt in episode.of_type(Prompt)]
        assert [prompt.endswith("<think>\n\n</think>\n\n") for prompt in prompts] == [True, True]
    options = ["--tools", "none", "--budget", 4, "--chat-template-kwargs", "{enable_thinking: false}"]
    assert "<think>" not in cli("ask", question, "--model", trained, *options)


@pytest.mark.skipif(not SHARED.exists(), reason="needs the shared cases")
def test_verls_rows_with_earlier_turns_run(run, tmp_path, trained, cli):
    data = SHARED.parent / "cases" / "verl-turns.jsonl"
    assert run(data, prompts_per_step=2)[0]["overflows"] == 0
    cli("eval", "--model", trained, "--task", "qa", "--data", data, "--budget", 20, "--out", tmp_path / "eval")
    said = [message["content"] for message in read_lines(tmp_path / "eval/episodes.jsonl")[0]["messages"]]
    assert said[:4] == ["POLICY: confirm first. Customer id 77.", "Cancel W1", "Shall I cancel W1?", "Yes please."]


def test_eval_gives_the_mean_reward_and_counts_failures(trained, cli, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", [*QUESTIONS[:3], QUESTIONS[3] | {"fault": "crash"}])
    command = ["eval", "--model", trained, "--environment", LEDGER, "--data", data, "--out", tmp_path / "eval"]
    printed = cli(*command, "--samples", 2, "--temperature", 0.01, "--environment-limits.processes", 1)
    (result,) = json.loads((tmp_path / "eval/summary.json").read_text())["results"]
    assert (result["accuracy"], result["scorer"], result["environment_failures"]) == ((3 + 7 + 6) / 4, "reward", 2)
    assert result["pass_hat"] == {"1": 0.75, "2": 0.75} and result["ci95"][0] < 4 < result["ci95"][1]
    assert (result["wrong"], result["truncated"], result["unparsed"]) == (0, 0, 0)
    assert "pass^k" in printed and "Tool: 3\n" in printed and "Reward: 3" in printed
    write_rows(data, [QUESTIONS[0] | {"fault": "raise"}, *QUESTIONS[1:4]])
    assert "other data: problem 1" in cli(*command, "--samples", 2, "--temperature", 0.01, ok=False)


def test_inspect_shows_a_conversation(trained, cli, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", [{"opening": EIGHT[0]["question"], "script": ["What is 3 plus 4?"]}])
    shown = cli("inspect", "--model", trained, "--environment", f"{classes.__file__}:Talk", "--data", data)
    assert shown.startswith("Question: What is 1 plus 2?") and "User: What is 3 plus 4?" in shown
    assert "[reward 2;" in shown


@pytest.mark.parametrize(
    ("row", "source", "message"),
    [
        ({"prompt": "Hi"}, "def reset(self, Task): pass", "`reset` needs the column 'Task', and it has prompt"),
        ({"prompt": "Hi"}, "def reset(self): pass", "no get_reward"),
        ({"answer": 1}, "def reset(self): 1 / 0", r"reset: .*mine.py, line 2: ZeroDivisionError"),
    ],
)
def test_an_environment_that_cannot_work_stops_rl_and_eval(run, cli, trained, tmp_path, row, source, message):
    (tmp_path / "mine.py").write_text(f"class Mine:\n  {source}")
    with pytest.raises((InputError, RunStopped), match=message):
        run([row], environment=f"{tmp_path}/mine.py:Mine", environment_limits={"processes": 1})
    arguments = ["--model", trained, "--environment", f"{tmp_path}/mine.py:Mine", "--data", tmp_path / "rows.jsonl"]
    assert message.rpartition("*")[2] in cli("eval", *arguments, ok=False)


@pytest.mark.slow
def test_an_openenv_server_trains(run):
    rows = [{"prompt": row["question"], "goal": int(row["answer"])} for row in EIGHT]
    with serve("Sums", sessions=8) as url:
        metrics = run(rows, environment=url, steps=2)
    assert all(0 < row["reward"] < 1 and row["updates"] and not row["environment_failures"] for row in metrics)


@pytest.mark.slow
def test_the_same_class_runs_in_trl_and_here(run, tmp_path):
    from datasets import Dataset
    from transformers import AutoTokenizer
    from trl import GRPOConfig, GRPOTrainer
    from trl.chat_template_utils import qwen3_chat_template

    base = make_base(tmp_path / "base", "qwen3", template=qwen3_chat_template, max_position_embeddings=2048)
    tokenizer = AutoTokenizer.from_pretrained(base, pad_token="<|endoftext|>")
    # A bias on each longer prefix has the random model write this call.
    call = tokenizer.encode('<tool_call>\n{"name": "python", "arguments": {"code": "1+2"}}\n</tool_call><|im_end|>')
    forced = {"sequence_bias": [[call[:length], 100.0 * length] for length in range(1, len(call) + 1)]}
    sizes = {"max_steps": 1, "num_generations": 2, "per_device_train_batch_size": 2, "max_completion_length": 300}
    sizes |= {"max_tool_calling_iterations": 1, "logging_steps": 1, "generation_kwargs": forced}
    row = {"prompt": [{"role": "user", "content": "What is "}], "opening": "1 plus 2?", "log": str(tmp_path / "log")}
    trainer = GRPOTrainer(
        str(base),
        args=GRPOConfig(str(tmp_path / "trl"), use_cpu=True, bf16=False, report_to=[], **sizes),
        train_dataset=Dataset.from_list([row | {"owner": "trl"}]),
        processing_class=tokenizer,
        environment_factory=classes.Ledger,
    )
    trainer.train()
    assert trainer.state.log_history[0]["rewards/Ledger/mean"] == 3
    (metrics,) = run([row | {"owner": "here"}], environment=LEDGER, prompts_per_step=1, temperature=0.01)
    assert metrics["reward"] == 3
    events = Counter(line.rpartition(" ")[0] for line in (tmp_path / "log").read_text().splitlines())
    assert events == {"reset trl": 2, "python trl": 2, "reset here": 4, "python here": 4}


@pytest.mark.slow
def test_64_episodes_on_two_workers_share_no_state_even_after_one_is_killed(trained, tmp_path, monkeypatch):
    log, seen, check = tmp_path / "log", [], FailureWatch.check
    data = write_rows(tmp_path / "rows.jsonl", [row | {"owner": row["answer"], "log": str(log)} for row in EIGHT])
    monkeypatch.setattr(
        FailureWatch, "check", lambda watch, groups, step: check(watch, seen.extend(groups) or groups, step)
    )
    sizes = {"steps": 1, "prompts_per_step": 8, "group_size": 8, "temperature": 0.01, "rollout": {"workers": 2}}
    limits = {"environment": f"{classes.__file__}:Crowd", "environment_limits": {"processes": 2}}
    train(rl_settings(trained, data, tmp_path / "run", **sizes, **limits))
    (row,) = read_lines(tmp_path / "run" / "metrics.jsonl")
    assert (row["replaced_workers"], row["environment_failures"], len(seen)) == (1, 0, 8)
    for group in seen:
        assert [episode.reward for episode in group.episodes] == [int(group.request.problem.answers[0])] * 8
    events = [line.split() for line in log.read_text().splitlines()]
    hosts = {int(pid) for _, _, pid in events}
    assert [event for event, _, _ in events].count("reset") == 64 + 32 and len(hosts) == 6
    assert not left_over([process for process in psutil.process_iter() if process.pid in hosts])
