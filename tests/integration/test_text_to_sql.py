"""These tests cover the text-to-SQL example: its guards, its reward, and the tutorial's commands on a tiny model."""

import importlib
import json
import re
import shlex
import shutil
import sqlite3
import subprocess
import sys

import pytest

from hybridlink import train_sft
from hybridlink.model.checkpoint import read_agent_config
from tests.support.server import serving
from tests.support.tiny import ROOT, make_base, make_tokenizer, read_lines, write_rows

TUTORIAL = (ROOT / "docs" / "tutorial-agent.md").read_text()
COUNT = "SELECT count(*) FROM orders"


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    """This is a copy of the example with its generated data, and the modules of that copy."""
    folder = tmp_path_factory.mktemp("home") / "text_to_sql"
    shutil.copytree(ROOT / "examples" / "text_to_sql", folder, ignore=shutil.ignore_patterns("data", "runs"))
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        make_data = importlib.import_module("make_data")
    for name in ("make_data", "database", "reward"):
        del sys.modules[name]
    make_data.write_database(make_data.random.Random(0))
    return make_data


@pytest.mark.parametrize(
    ("sql", "message"),
    [
        ("DELETE FROM orders", "not authorized"),
        ("CREATE TEMP TABLE copy AS SELECT * FROM orders", "not authorized"),
        ("ATTACH 'other.db' AS other", "not authorized"),
        ("VACUUM INTO 'other.db'", "authoriz"),
        ("PRAGMA query_only = 0", "not authorized"),
        ("SELECT 1; DROP TABLE orders", "one statement"),
        ("SELECT zeroblob(1000000000)", "not authorized"),
        ("WITH RECURSIVE n(x) AS (SELECT 1 UNION ALL SELECT x + 1 FROM n) SELECT max(x) FROM n", "not authorized"),
        ("SELECT count(*) FROM orders a, orders b, orders c", "interrupted"),
        (f"SELECT {'||'.join('a' * 20)} FROM (SELECT '{'x' * 100}' || item AS a FROM orders)", "too big"),
    ],
)
def test_a_query_can_only_read_and_is_bounded(example, monkeypatch, sql, message):
    monkeypatch.chdir(example.FILE.parent)
    files = {path: path.read_bytes() for path in example.FILE.parent.iterdir()}
    with pytest.raises(sqlite3.Error, match=message):
        example.Database().query(sql)
    assert {path: path.read_bytes() for path in example.FILE.parent.iterdir()} == files


@pytest.mark.parametrize(
    ("sql", "reply", "expected"),
    [
        ("SELECT count(item) FROM orders", "There were 3000 orders.", 1),
        (COUNT, "There were 300 orders.", 0),
        (COUNT, "There were 3000 or 3001.", 0),
        (f"{COUNT} WHERE refund", "There were 3000 orders.", 0),
        (None, "There were 3000 orders.", 0),
    ],
)
def test_the_reward_needs_the_right_rows_and_a_reply_that_states_them(example, sql, reply, expected):
    database = example.Database()
    database.reset()
    if sql:
        database.query(sql)
    assert example.correct([[{"role": "assistant", "content": reply}]], [database], [COUNT]) == [expected]


def test_no_query_is_in_two_files(example):
    splits = example.make_questions(example.random.Random(0))
    assert len({question.sql() for split in splits.values() for question in split}) == 540


def test_python_trains_on_raw_logs_and_keeps_their_prompt_and_tool(example, tmp_path):
    logs = [question.log(False) for question in example.make_questions(example.random.Random(0))["logs"][:2]]
    model = make_base(tmp_path / "base", max_position_embeddings=1024, num_hidden_layers=1)
    run = train_sft(model, logs, tmp_path / "run", text_only=True, stages={"self_conditioned": {"epochs": 0}})
    trained = read_agent_config(run.final)
    assert (trained.format, trained.system_prompt, [*trained.tool_schemas]) == ("chat", example.SYSTEM, example.TOOLS)


def learnable(example, folder):
    """Cut the data to what a tiny model can learn by heart, and return such a model that has learnt nothing yet.

    All questions ask the same, and each is logged with and without the mistake, so that a group's rewards differ.
    """
    filters, revenue = {"item": "lamp", "month": "March"}, example.MEASURES[2]
    phrases = ("for lamps in March", "in March for lamps")
    asked = [wording.format(phrase) for wording in revenue.wordings for phrase in phrases]
    questions = [example.Question(text, revenue, filters) for text in asked]
    logs = [question.log(mistaken) for question in questions for mistaken in (False, False, True)]
    write_rows(folder / "data" / "logs.jsonl", logs)
    for name in ("train", "test"):
        write_rows(folder / "data" / f"{name}.jsonl", [question.row() for question in questions])
    texts = [json.dumps(logs).replace('\\"', '"'), "<tool_call>\n</tool_call> <tool_response>"]
    tokenizer = make_tokenizer().train_new_from_iterator(texts, 600, show_progress=False)
    sizes = {"hidden_size": 64, "head_dim": 16, "intermediate_size": 128, "initializer_range": 0.05}
    base = make_base(folder / "base", spare_rows=300, max_position_embeddings=1024, **sizes)
    tokenizer.save_pretrained(base)
    return base


@pytest.mark.slow
def test_the_tutorial_runs_on_a_tiny_model(example, cli, monkeypatch):
    monkeypatch.chdir(folder := example.FILE.parents[1])
    script = "".join(re.findall(r"```sh\n(.*?)```", TUTORIAL, re.DOTALL)).replace("\\\n", "")
    _copy, (_, make_data), *commands, (_, _, _, exported, *serve_options) = map(shlex.split, script.splitlines())
    printed = subprocess.check_output([sys.executable, make_data], text=True)
    assert all(f"| {floor} |" in TUTORIAL for floor in re.findall(r"scores (\d+%)", printed))

    sft = "--freeze-embeddings false --cpu-bf16 false --batch-size 6 --micro-batch-size 6"
    sft += " --stages.format_activation.epochs 50 --stages.format_activation.lr 6e-3"
    link = "--sft.lookahead.width 64 --sft.lookahead.layers 1 --sft.lora null --sft.cpu-bf16 false"
    link += " --sft.stages.hybridlink_activation.epochs 30 --sft.stages.hybridlink_activation.lr 6e-3"
    link += " --sft.stages.self_conditioned.epochs 40 --sft.stages.self_conditioned.lr 2e-3"
    smaller = {
        "sft": f"--model {learnable(example, folder)} {sft}",
        "compress": f"--validation-size 1 --test-size 1 --timed 1 --samples 2 --sample-temperature 1 {link}",
        "rl": "--steps 1 --prompts-per-step 6 --cpu-bf16 false",
        "audit": "--swap-only",
    }
    for _, command, *arguments in commands:
        cli(command, *arguments, *smaller.get(command, "").split())

    runs = folder / "runs"
    assert json.loads((runs / "compress" / "eval" / "summary.json").read_text())["verdict"]["measure"] == "reward"
    (step,) = read_lines(runs / "rl" / "metrics.jsonl")
    assert 0 < step["reward_of_correct"] < 1 and step["updates"]
    agent, _, trained = json.loads((runs / "rl" / "eval" / "summary.json").read_text())["results"]
    assert agent["accuracy"] == trained["accuracy"] == trained["thought_latently"] == 1
    assert trained["forward_passes"] < agent["forward_passes"] / 2
    assert "swapped" in (runs / "rl" / "eval" / "audit.json").read_text()

    (client,) = re.findall(r"```python\n(.*?)```", TUTORIAL, re.DOTALL)
    with serving(exported, folder, *serve_options) as server:
        exec(client.replace("http://127.0.0.1:8000", server.url), names := {})
        (call,) = server.chat(names["question"]["content"], tools=example.TOOLS).choices[0].message.tool_calls
    result = example.Database().query(json.loads(call.function.arguments)["sql"])
    assert result in names["reply"].reasoning_content and names["reply"].content == f"The revenue was {result}."
