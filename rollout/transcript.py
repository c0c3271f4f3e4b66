"""A transcript is an episode's record as a log that people read."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any


def transcript(record: dict[str, Any]) -> str:
    """Show the question and the reply, or for a team each member's prompt and what it did."""
    if "messages" in record:
        lines = (line for message in record["messages"] if message["role"] != "system" for line in _said(message))
        return _with_steps("\n".join(lines), record["spans"], record.get("thoughts", ()))
    if "agents" not in record:
        reply = _with_steps(record["output"], record["spans"], record.get("thoughts", ()))
        return f"Question: {record['question']}\n{reply}"
    *helpers, last = record["agents"]
    own_spans = [span for span in record["spans"] if span["exit"] != "handed_on"]
    replies = [member["output"] or f"[{member['latent_steps']} latent steps]" for member in helpers]
    replies.append(_with_steps(last["output"], own_spans))
    parts = []
    for member, reply in zip(record["agents"], replies, strict=True):
        prompt = "\n".join(f"> {line}".rstrip() for line in member["prompt"].splitlines())
        parts.append(f"--- {member['name']}\n{prompt}\n{reply}")
    return "\n".join(parts)


def _said(message: dict[str, Any]) -> Iterator[str]:
    if reasoning := message.get("reasoning_content"):
        yield f"Thinking: {reasoning}"
    if message["content"]:
        yield f"{message['role'].title()}: {message['content']}"
    for call in message.get("tool_calls", ()):
        yield f"Call: {call['function']['name']} {json.dumps(call['function']['arguments'], ensure_ascii=False)}"


def _with_steps(output: str, spans: list[dict[str, Any]], thoughts: Sequence[str] = ()) -> str:
    """Put each span's length and thought after its `<latent>`. A span that was cut off has no `</latent>`."""
    pairs = zip(spans, thoughts or [""] * len(spans), strict=True)
    filled = (f"[{span['steps']} steps]{thought}" for span, thought in pairs)
    return re.sub(r"(?m)<latent>(?=</latent>|$)", lambda opening: opening[0] + next(filled, ""), output)
