"""The chat completions route and the responses route share these parts of a reply."""

import json
from collections.abc import Collection
from typing import Any, Protocol

from rollout.server.errors import Refusal
from rollout.server.reply import Delta, Done

Json = dict[str, Any]


class Writer(Protocol):
    """A writer builds one reply for its route. All methods but `whole` return what a stream sends at that point."""

    def start(self) -> str: ...

    def add(self, index: int, event: Delta | Done) -> str:
        """Add an event of the choice `index`."""

    def end(self) -> str: ...

    def fail(self, refusal: Refusal) -> str: ...

    def whole(self) -> Json: ...


def server_sent(data: Json, event: str = "") -> str:
    return f"event: {event}\n" * bool(event) + f"data: {json.dumps(data)}\n\n"


def costs(choices: Collection[Done]) -> Json:
    """Sum the counts that we add to OpenAI's `usage`."""
    counts = ("text_tokens", "latent_steps", "merged_tokens", "forward_passes", "tool_calls")
    return {count: sum(getattr(done.turn, count) for done in choices) for count in counts}
