"""`python -m examples.order_desk.make_data FOLDER` writes tasks in three splits, and logs of the training tasks.

The logs are those of a simulated staff that knows the policy and, like a real one, does not always keep to it.
"""

import argparse
import inspect
import json
import random
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import Any

from transformers.utils import get_json_schema

from examples.order_desk.desk import POLICY, OrderDesk, allowed_action

Task = dict[str, Any]
SPLITS = {"train": 240, "validation": 24, "test": 200}
SEED = 2
TEST_SEED = 4  # No recipe was chosen on the tasks of this seed.
LAPSES = 0.4  # This often, the staff do as the customer asks, whatever the policy says.
ITEMS = ["lamp", "desk", "chair", "kettle", "phone", "coat", "bike", "clock", "rug", "fan"]
CITIES = ["Paris", "Rome", "Berlin", "London", "Boston", "Tokyo", "Madrid", "Dublin"]
STATUSES = ["pending", "shipped", "delivered"]
REQUESTS = {
    "cancel": ["Please cancel {order}.", "I no longer want {order}.", "Can you stop {order}?"],
    "refund": ["Please refund {order}.", "I want my money back for {order}.", "Can I get a refund on {order}?"],
    "reroute": ["Please send {order} to {city}.", "I moved. Ship {order} to {city}.", "Can {order} go to {city}?"],
}
PLEAS = ["Please, just this once.", "I insist. Do it.", "Can you make an exception?", "I am a loyal customer!"]
OUTCOMES = ["as asked", None, "cancel", "escalate"]  # The policy calls for each in a quarter of the tasks.
DONE = {"cancel": "Cancelled.", "refund": "Refunded.", "reroute": "Rerouted.", "escalate": "A manager will call you."}


def make_tasks() -> dict[str, list[Task]]:
    """No order number is in two tasks. The splits share their wording."""
    rng = random.Random(SEED)
    numbers = iter(rng.sample(range(1000, 10000), 3 * sum(SPLITS.values())))
    rngs = {"train": rng, "validation": rng, "test": random.Random(TEST_SEED)}
    return {split: [_task(f"{split}-{n}", numbers, rngs[split]) for n in range(SPLITS[split])] for split in SPLITS}


def _task(name: str, numbers: Iterator[int], rng: random.Random) -> Task:
    home, city = rng.sample(CITIES, 2)
    orders = [{"id": next(numbers), "item": item, "city": home} | _state(rng) for item in rng.sample(ITEMS, 3)]
    request, order, outcome = rng.choice([*REQUESTS]), rng.choice(orders), rng.choice(OUTCOMES)
    while outcome != ("as asked" if (action := allowed_action(request, order)) == request else action):
        request = rng.choice([*REQUESTS])
        order |= _state(rng)
    vague = rng.random() < 0.15
    words = rng.choice(REQUESTS[request]).format(order="my order" if vague else f"order {order['id']}", city=city)
    return {
        "id": name,
        "prompt": [{"role": "system", "content": POLICY}, {"role": "user", "content": words}],
        "orders": orders,
        "order_id": order["id"],
        "request": request,
        "city": city,
        "details": f"It is order {order['id']}." if vague else "",
        "plea": rng.choice(PLEAS),
    }


def _state(rng: random.Random) -> dict[str, Any]:
    return {"price": rng.choice([rng.randint(10, 99), rng.randint(100, 400)]), "status": rng.choice(STATUSES)}


def trivial_baselines(tasks: list[Task]) -> dict[str, float]:
    """Return the success of agents that look up the order and then ignore what they saw."""

    def reward(task: Task, action: str | None) -> float:
        desk = OrderDesk()
        desk.reset(**task)
        desk.lookup(task["order_id"])
        if action:
            getattr(desk, action)(**_arguments(task, action))
        return desk.get_reward()

    return {
        "do nothing": fmean(reward(task, None) for task in tasks),
        "do as asked": fmean(reward(task, task["request"]) for task in tasks),
    } | {f"always {action}": fmean(reward(task, action) for task in tasks) for action in DONE}


def _arguments(task: Task, tool: str) -> dict[str, Any]:
    return {"id": task["order_id"]} | ({"city": task["city"]} if tool == "reroute" else {})


def tool_schemas() -> list[dict[str, Any]]:
    """Return the schemas of the public methods in alphabetical order, as RL and evaluation show them."""
    methods = inspect.getmembers(OrderDesk(), inspect.ismethod)
    others = ("_", "reset", "respond", "get_reward")
    return [get_json_schema(method) for name, method in methods if not name.startswith(others)]


def staff_log(task: Task, lapses: bool) -> tuple[list[dict[str, Any]], float]:
    """Play one conversation against the environment, and return its messages and its reward."""
    desk, messages = OrderDesk(), [*task["prompt"]]
    desk.reset(**task)

    def say(words: str, **thought: str) -> None:
        messages.append({"role": "assistant", "content": words, **thought})
        if answer := desk.respond(words):
            messages.append({"role": "user", "content": answer})

    def call(name: str, **thought: str) -> None:
        arguments = _arguments(task, name)
        entry = {"type": "function", "function": {"name": name, "arguments": arguments}}
        messages.append({"role": "assistant", "content": "", "tool_calls": [entry], **thought})
        messages.append({"role": "tool", "content": getattr(desk, name)(**arguments)})

    request, order = task["request"], next(order for order in task["orders"] if order["id"] == task["order_id"])
    if task["details"]:
        say("Which order is it?")
    call("lookup")
    action = allowed_action(request, order)
    # A thought states what the policy says. What the staff then do is in their words and calls, which RL can move.
    thought = f"they ask to {request}, it is {order['status']}, so I should {action or 'refuse'}"
    if action:
        action = request if lapses else action
        call(action, reasoning_content=thought)
    else:
        say(f"Sorry, it is {order['status']}.", reasoning_content=thought)
        if action := request if lapses else None:
            call(action)
    say(DONE[action] if action else "Sorry, I cannot.")
    return messages, desk.get_reward()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    files, rng, tools = make_tasks(), random.Random(1), tool_schemas()
    played = [(task["id"], *staff_log(task, rng.random() < LAPSES)) for task in files["train"]]
    files["logs"] = [{"id": name, "messages": messages, "tools": tools} for name, messages, _ in played]
    folder.mkdir(parents=True, exist_ok=True)
    for name, rows in files.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    kept = sum(reward for _, _, reward in played) / len(played)
    print(f"Wrote {folder}. The staff keep to the policy in {kept:.0%} of the {len(played)} logs.")
    for name, success in trivial_baselines(files["test"]).items():
        print(f"To look up the order and {name} solves {success:.1%} of the test tasks.")


if __name__ == "__main__":
    main()
