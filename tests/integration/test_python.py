"""These tests use `Agent`, `evaluate`, `train_rl` and `train_sft` from Python."""

import datetime
import json
import os
import pickle
import subprocess
import sys
import threading

import numpy as np
import pytest
from datasets import Dataset, DatasetDict

from hybridlink import Agent, evaluate, train_rl, train_sft
from hybridlink.data.staging import Staging
from hybridlink.episode import Episode, Observation, Prompt, Text, Thought
from hybridlink.errors import InputError
from rollout import Rules
from rollout.distributed import cluster
from tests.support import in_process
from tests.support.tiny import EIGHT, ROOT, Adder, assert_same_episode, read_lines

QUESTION = "What is 3 plus 4?"
MONTY = {"python": {"sandbox": "monty"}}
GENTLE = {name: {"epochs": 0} for name in ("format_activation", "hybridlink_activation")}
GENTLE["self_conditioned"] = {"epochs": 1, "lr": 1e-6, "link_lr": 1e-6}
SCRIPT = """
import sys
from hybridlink import train_sft
from tests.integration.test_python import EIGHT, GENTLE
run = train_sft(sys.argv[1], EIGHT, "run", system_prompt="Be brief.", stages=GENTLE, batch_size=4, nproc=2)
print("steps", len(run.metrics))
"""


@pytest.fixture(scope="module")
def agent(dense):
    return Agent.from_pretrained(dense, tools=[Adder()], engine={"max_batch": 4})


def test_an_episode_has_its_answer_and_its_decoded_thoughts(agent, trained):
    for each in (agent, Agent.from_pretrained(trained, tools=[Adder()])):
        episode = pickle.loads(pickle.dumps(each.run(QUESTION)))
        assert (episode.answer, episode.thoughts) == ("7", [" add 3 plus 4", " check it again"])
    assert agent.chat().send(QUESTION).thoughts == episode.thoughts
    assert agent.run(QUESTION, rules=Rules(budget=12)).answer is None


def test_merged_thoughts_show_their_exact_tokens_and_follow_the_rules(lookahead, cli):
    merging = Agent.from_pretrained(lookahead, tools=[Adder()])
    merged, single = (merging.run(QUESTION, rules=Rules(confidence=p, draft="none")) for p in (None, 1))
    assert merged.thoughts == [" add 3 plus 4", " check it again"] and merged.latent_steps < merged.merged_tokens
    assert single.latent_steps == single.merged_tokens and merged.forward_passes == merged.kv_positions
    command = ["ask", "--model", lookahead, "--json", "--python.sandbox", "monty", "--confidence", 1, QUESTION]
    assert json.loads(cli(*command))["latent_steps"] == single.latent_steps


def test_the_agent_takes_messages_and_streams(agent):
    expected = agent.run(QUESTION)
    assert_same_episode(agent.run([{"role": "user", "content": QUESTION}]), expected)
    pieces = list(agent.stream(QUESTION))
    assert len(pieces) > 10 and "".join(pieces) == expected.output
    left = agent.stream(QUESTION)
    next(left)
    assert agent._engine.core.active
    left.close()
    assert not agent._engine.core.active
    with pytest.raises(InputError, match="not one message"):
        agent.run_many([{"role": "user", "content": QUESTION}])


def test_the_agent_names_a_faulty_option(dense):
    with pytest.raises(InputError, match=r"backend: .*'vllm_native'"):
        Agent.from_pretrained(dense, backend="sglang")
    with pytest.raises(InputError, match="did you mean 'max_batch'"):
        Agent.from_pretrained(dense, engine={"max_bach": 1})


def test_text_stays_text_in_a_notebook():
    tag = "<img src=x>"
    thought = Thought(ids=[1], readings=(tag,))
    page = Episode([Prompt([1], tag), Text([1], tag), thought, Observation([1], tag, "python")], "eos")._repr_html_()
    assert "<img" not in page and page.count("&lt;img src=x&gt;") == 4


def test_sft_takes_a_dataset_and_resumes_with_equal_rows_only(trained, tmp_path):
    rows = Dataset.from_list(EIGHT)
    settings = {"config": "benchmarks/mawps/sft.yaml", "stages": GENTLE, "batch_size": 4, "system_prompt": "Be brief."}
    settings |= {"validation": {"data": rows.take(2), "every": 2}, "span": {"min_steps": 2}, **MONTY}
    run = train_sft(trained, rows, tmp_path, **settings)
    assert (run.final, run.best) == (tmp_path / "final", tmp_path / "best") and run.metrics[-1]["eval_accuracy"] == 1
    assert train_sft(trained, rows.with_format("numpy"), tmp_path, **settings) == run
    with pytest.raises(InputError, match=r"another data\.0\.path"):
        train_sft(trained, rows.skip(1), tmp_path, **settings)
    result = evaluate(run, "math", data=[*EIGHT[:3], EIGHT[3] | {"answer": "0"}], **MONTY)
    assert result.accuracy == 0.75 and [row["score"] for row in result.episodes] == [1, 1, 1, 0]
    assert "75.0%" in str(result) and "75.0%" in result._repr_html_()


def test_rl_and_evaluation_take_functions_and_classes_that_no_file_defines(trained, tmp_path, monkeypatch):
    monkeypatch.setattr(cluster, "connect", in_process.connect)
    bonus = 100

    class Counter:
        def reset(self, start, **row):
            self.total = start

        def python(self, code: str) -> int:
            """Adds the digits.

            Args:
                code: A sum.
            """
            self.total += 1
            return sum(int(digit) for digit in code if digit.isdigit())

        def get_reward(self):
            return self.total

    def generous(start):
        return bonus + start

    def python(code: str) -> int:
        """Gets every sum wrong."""
        return 9

    rows = Dataset.from_list([{"prompt": QUESTION, "start": 2}])
    sizes = {"steps": 1, "prompts_per_step": 1, "group_size": 2, "minibatches": 1, "temperature": 0.01}
    run = train_rl(trained, rows, tmp_path, environment=Counter, reward_functions=generous, **sizes)
    assert (run.metrics[0]["accuracy"], run.metrics[0]["reward_of_generous"]) == (3, 102)
    assert evaluate(run, data=rows, environment=Counter).accuracy == 3
    (episode,) = evaluate(run, "math", data=EIGHT[:1], tools=[python]).episodes
    assert "<result>9</result>" in episode["output"]


def test_rows_keep_their_values_and_what_cannot_travel_is_refused(tmp_path):
    staging, lock = Staging(tmp_path), threading.Lock()
    name = staging.data([{"day": datetime.date(2026, 1, 2), "n": np.int64(3), "text": "é\u2028"}], "data")
    assert read_lines(tmp_path / name) == [{"day": "2026-01-02", "n": 3, "text": "é\u2028"}]
    faults = {"has no rows": [], "row 2: expected a mapping": [{}, "text"], "row 1: a value of type set": [{"a": {1}}]}
    for fault, rows in (faults | {"of train; pick one split": DatasetDict(train=Dataset.from_list(EIGHT))}).items():
        with pytest.raises(InputError, match=fault):
            staging.data(rows, "data")

    def locked():
        return lock

    with pytest.raises(InputError, match="locked runs in other processes, and cannot be pickled"):
        staging.code(locked, "reward")
    with pytest.raises(InputError, match="made with `def`"):
        staging.code(lambda: 1, "reward")
    with pytest.raises(InputError, match="did you mean 'steps'"):
        train_rl("model", EIGHT, tmp_path, stepz=1)
    with pytest.raises(InputError, match="give `output`"):
        train_sft("model", EIGHT)


@pytest.mark.slow
def test_a_script_called_train_sft_starts_two_ranks(trained, tmp_path):
    (tmp_path / "train_sft.py").write_text(SCRIPT)
    command, env = [sys.executable, "train_sft.py", trained], os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=600)
    assert done.stdout.endswith("steps 2\n"), done.stderr[-3000:]
    assert (tmp_path / "run" / "inputs" / "sft.yaml").exists()


@pytest.mark.slow
def test_the_notebook_trains_evaluates_and_shows_thoughts(lookahead, tmp_path):
    import nbformat
    from nbclient import NotebookClient

    notebook = nbformat.read(ROOT / "examples" / "notebook.ipynb", as_version=4)
    sft = {"stages": GENTLE, "system_prompt": "Be brief.", "tokens_per_thought": 4, **MONTY}
    rl = {"steps": 1, "prompts_per_step": 2, "rules": {"budget": 60}, **MONTY}
    (parameters,) = [cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", ())]
    parameters.source = f"MODEL, ROWS, SFT, RL = {str(lookahead)!r}, 20, {sft}, {rl}"
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    pages = [
        out.data.get("text/html", "") for cell in notebook.cells for out in cell.get("outputs", ()) if "data" in out
    ]
    assert "accuracy" in pages[-2] and "<mark" in pages[-1] and "&lt;result" in pages[-1]
    assert len(read_lines(tmp_path / "runs" / "notebook" / "rl" / "metrics.jsonl")) == 1
