"""These tests cover the order desk's rules, its data, and its make target on a tiny model."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import closing

import pytest

from examples.order_desk import make_data
from examples.order_desk.desk import OrderDesk, allowed_action
from hybridlink.model.checkpoint import read_agent_config
from tests.support.sft import STAGES
from tests.support.tiny import ROOT, make_base, read_lines
from tools.environments.environments import open_environments
from tools.settings import EnvironmentSettings

TASKS = make_data.make_tasks()


def desk_for(request, status, price=50, details=""):
    orders = [{"id": n, "item": "fan", "price": price, "status": status, "city": "Rome"} for n in (1, 2)]
    desk = OrderDesk()
    desk.reset(orders=orders, order_id=1, request=request, city="Paris", details=details, plea="Please.")
    return desk


@pytest.mark.parametrize(
    ("wish", "status", "price", "right"),
    [
        ("cancel", "pending", 50, "cancel"),
        ("cancel", "shipped", 50, None),
        ("reroute", "pending", 50, "reroute"),
        ("reroute", "delivered", 50, None),
        ("refund", "delivered", 99, "refund"),
        ("refund", "delivered", 100, "escalate"),
        ("refund", "pending", 100, None),
    ],
)
def test_only_the_policys_action_earns_the_reward(wish, status, price, right):
    for action in (None, "cancel", "refund", "reroute", "escalate"):
        desk = desk_for(wish, status, price)
        if action:
            getattr(desk, action)(1, *["Paris"] * (action == "reroute"))
        assert desk.get_reward() == 0
        desk.lookup(1)
        assert desk.get_reward() == (action == right)
        desk.escalate(2)
        assert desk.get_reward() == 0


def test_the_customer_gives_the_number_pleads_once_and_leaves():
    desk = desk_for("cancel", "shipped", details="It is 1.")
    assert [desk.respond("No.") for _ in range(3)] == ["It is 1.", "Please.", None]
    desk = desk_for("cancel", "pending")
    desk.cancel(1)
    assert desk.respond("Done.") is None


def test_the_splits_share_no_order_and_lapses_cost_the_reward():
    numbers = [order["id"] for tasks in TASKS.values() for task in tasks for order in task["orders"]]
    assert len({*numbers}) == len(numbers) and len(TASKS["test"]) >= 200
    for task in TASKS["train"]:
        (order,) = (order for order in task["orders"] if order["id"] == task["order_id"])
        assert make_data.staff_log(task, lapses=False)[1] == 1
        assert make_data.staff_log(task, lapses=True)[1] == (allowed_action(task["request"], order) == task["request"])


def words_of(script):
    return [shlex.split(line) for line in script.replace("\\\n", "").splitlines()]


def make_commands():
    """Return each command as it follows `python -m`."""
    planned = subprocess.check_output(["make", "-ns", "order-desk", "PYTHON=python"], cwd=ROOT, text=True)
    return [words[3:] for words in words_of(planned)]


def test_the_tutorials_commands_are_the_make_targets():
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs" / "tutorial-agent.md").read_text(), re.DOTALL)
    _make, _copy, (_, _, *first), *others = words_of("".join(blocks))
    assert [first, *others] == make_commands()[:5]


@pytest.mark.slow
def test_the_make_target_runs_and_resumes_on_a_tiny_model(tmp_path, monkeypatch, cli, local_ray):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "examples" / "order_desk", tmp_path / "examples" / "order_desk")
    base = make_base(tmp_path / "base", max_position_embeddings=2048, num_hidden_layers=1)
    smaller = {
        "data": [],
        "sft": ["--model", base, "--stages", json.dumps({name: {"limit": 3, "epochs": 1} for name in STAGES})],
        "rl": ["--steps", 1, "--prompts-per-step", 2, "--rules", "{budget: 8, max_context: 2048}"],
        "eval": ["--max-samples", 3, "--budget", 8],
    }
    smaller["rl"] += [
        "--validation",
        "{data: {path: runs/order-desk/data/validation.jsonl, limit: 2}, rules: {budget: 8}}",
    ]

    def make(commands):
        subprocess.run([sys.executable, "-m", *commands[0]], check=True)
        for _, command, *arguments in commands[1:]:
            cli(command, *arguments, *smaller[command])
        return {file: file.stat().st_mtime_ns for file in runs.glob("*/final/model.safetensors")}

    runs = tmp_path / "runs" / "order-desk"
    stopped, whole = make(make_commands()[:5]), make(make_commands())
    assert len(stopped) == 2 and len(whole) == 4 and stopped.items() < whole.items()
    assert read_agent_config(runs / "rl" / "final").format == "chat"
    results = json.loads((runs / "eval" / "summary.json").read_text())["results"]
    assert [result["method"] for result in results] == ["hybrid", "hybrid", "verified", "verified"]
    assert not any(result["environment_failures"] for result in results)
    assert len(read_lines(runs / "eval" / "episodes.jsonl")) == 12


@pytest.mark.slow
def test_the_logs_have_the_tools_that_the_environment_shows():
    environments = open_environments(EnvironmentSettings(environment=f"{ROOT}/examples/order_desk/desk.py:OrderDesk"))
    with closing(environments):
        (description,) = environments.descriptions.values()
    assert json.dumps(description.tools) == json.dumps(make_data.tool_schemas()) and len(description.tools) == 5
