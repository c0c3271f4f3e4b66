"""The chat completions route and the responses route share these parts of a reply."""

import json
from collections.abc import Collection
from typing import Any

from rollout.server.reply import Done

Json = dict[str, Any]


def server_sent(data: Json, event: str = "") -> str:
    return f"event: {event}\n" * bool(event) + f"data: {json.dumps(data)}\n\n"


def costs(choices: Collection[Done]) -> Json:
    """Sum the counts that we add to OpenAI's `usage`."""
    counts = ("text_tokens", "latent_steps", "merged_tokens", "forward_passes", "tool_calls")
    return {count: sum(getattr(done.turn, count) for done in choices) for count in counts}
