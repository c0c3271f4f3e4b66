"""What the routes' replies have in common."""

import json
from typing import Any, Protocol

from rollout.server.job import Done
from rollout.server.reply import Delta

Json = dict[str, Any]


class Writer(Protocol):
    """One reply in the shapes of its route. All but `whole` return what a stream would send for it."""

    def start(self) -> str: ...

    def add(self, index: int, event: Delta | Done) -> str:
        """An event of the choice `index`."""

    def end(self) -> str: ...

    def fail(self, status: int, message: str) -> str: ...

    def whole(self) -> Json: ...


def server_sent(data: Json, event: str = "") -> str:
    return f"event: {event}\n" * bool(event) + f"data: {json.dumps(data)}\n\n"


def error_body(status: int, message: str) -> Json:
    kind = "server_error" if status >= 500 else "invalid_request_error"
    return {"error": {"message": message, "type": kind, "param": None, "code": status}}
