"""This shop's order desk is an environment in TRL's convention. It imports nothing from HybridLink.

The tools do as they are told, as a back office does. Keeping to the policy is the agent's job.
"""

import copy
from typing import Any

POLICY = (
    "Pending: cancel or reroute; to refund, cancel. Shipped: escalate a reroute. "
    "Delivered: refund; over $99, escalate. Refuse the rest."
)
REFUND_LIMIT = 99
ACTIONS = {  # The policy answers a request for an order of this status with this tool.
    ("cancel", "pending"): "cancel",
    ("reroute", "pending"): "reroute",
    ("refund", "pending"): "cancel",
    ("reroute", "shipped"): "escalate",
    ("refund", "delivered"): "refund",
}

Order = dict[str, Any]


def allowed_action(request: str, order: Order) -> str | None:
    """Return the tool that the policy calls for, if any."""
    action = ACTIONS.get((request, order["status"]))
    return "escalate" if action == "refund" and order["price"] > REFUND_LIMIT else action


class OrderDesk:
    def reset(
        self, orders: list[Order], order_id: int, request: str, city: str, details: str, plea: str, **_: Any
    ) -> None:
        """The arguments are a task's columns. `details` is empty if the first message has the order's number."""
        self._orders = {order["id"]: dict(order) for order in orders}
        self._order_id, self._details, self._plea = order_id, details, plea
        self._start = copy.deepcopy(self._orders)
        self._goal = copy.deepcopy(self._orders)
        changes: dict[str | None, Order] = {
            None: {},
            "cancel": {"status": "cancelled"},
            "refund": {"status": "refunded"},
            "reroute": {"city": city},
            "escalate": {"escalated": True},
        }
        self._goal[order_id] |= changes[allowed_action(request, self._orders[order_id])]
        self._looked_up: set[int] = set()

    def lookup(self, id: int) -> str:
        """Show an order.

        Args:
            id: order
        """
        order = self._order(id)
        self._looked_up.add(id)
        return f"{order['item']}, ${order['price']}, {order['status']}"

    def cancel(self, id: int) -> str:
        """Cancel it.

        Args:
            id: order
        """
        self._order(id)["status"] = "cancelled"
        return "ok"

    def refund(self, id: int) -> str:
        """Pay it back.

        Args:
            id: order
        """
        self._order(id)["status"] = "refunded"
        return "ok"

    def reroute(self, id: int, city: str) -> str:
        """Send it elsewhere.

        Args:
            id: order
            city: new
        """
        self._order(id)["city"] = city
        return "ok"

    def escalate(self, id: int) -> str:
        """Ask a manager.

        Args:
            id: order
        """
        self._order(id)["escalated"] = True
        return "ok"

    def respond(self, reply: str) -> str | None:
        """The scripted customer gives the order's number if it was left out, and pleads once if nothing is done.

        Args:
            reply: the agent's
        """
        if self._details:
            message, self._details = self._details, ""
        elif self._orders == self._start:
            message, self._plea = self._plea, ""
        else:
            return None
        return message or None

    def get_reward(self) -> float:
        """Return 1 if the database is as the policy wants it. A refusal counts only if the order was looked up."""
        return float(self._orders == self._goal and self._order_id in self._looked_up)

    def _order(self, id: int) -> Order:
        if id not in self._orders:
            raise ValueError("no such order")
        return self._orders[id]
