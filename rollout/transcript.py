"""An episode's record as a log that people read."""

from typing import Any


def transcript(record: dict[str, Any]) -> str:
    """The question and the reply; for a team, each member's prompt and what it did."""
    if "agents" not in record:
        return f"Question: {record['question']}\n{_with_steps(record['output'], record['spans'])}"
    *helpers, last = record["agents"]
    own_spans = [span for span in record["spans"] if span["exit"] != "handed_on"]
    replies = [member["output"] or f"[{member['latent_steps']} latent steps]" for member in helpers]
    replies.append(_with_steps(last["output"], own_spans))
    parts = []
    for member, reply in zip(record["agents"], replies, strict=True):
        prompt = "\n".join(f"> {line}".rstrip() for line in member["prompt"].splitlines())
        parts.append(f"--- {member['name']}\n{prompt}\n{reply}")
    return "\n".join(parts)


def _with_steps(output: str, spans: list[dict[str, Any]]) -> str:
    for span in spans:
        output = output.replace("<latent></latent>", f"<latent>[{span['steps']} steps]</latent>", 1)
    return output
