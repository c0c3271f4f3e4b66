"""These tests cover the order desk's rules and its data."""

import json
from contextlib import closing

import pytest

from examples.order_desk import make_data
from examples.order_desk.desk import OrderDesk, allowed_action
from tests.support.tiny import ROOT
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
        ("refund", "pending", 100, "cancel"),
        ("refund", "shipped", 50, None),
        ("reroute", "shipped", 50, "escalate"),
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


def test_agents_that_ignore_the_order_fail_most_tasks():
    floors = make_data.trivial_baselines(TASKS["test"])
    assert len(floors) == 6 and 0.25 < max(floors.values()) < 0.4


@pytest.mark.slow
def test_the_logs_have_the_tools_that_the_environment_shows():
    environments = open_environments(EnvironmentSettings(environment=f"{ROOT}/examples/order_desk/desk.py:OrderDesk"))
    with closing(environments):
        (description,) = environments.descriptions.values()
    assert json.dumps(description.tools) == json.dumps(make_data.tool_schemas()) and len(description.tools) == 5
