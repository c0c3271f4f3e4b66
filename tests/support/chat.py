"""Real chat templates on the tiny tokenizer, and a conversation with tools."""

from pathlib import Path

import trl

from hybridlink.model.anchors import add_anchor_tokens
from hybridlink.model.renderer import Renderer
from tests.support.tiny import make_tokenizer


def template(name):
    return (Path(trl.__file__).parent / "chat_templates" / f"{name}.jinja").read_text()


def renderer_with(name):
    """`name` is that of one of TRL's copies of the models' templates, or None."""
    tokenizer = make_tokenizer(name and template(name))
    stops = ["<|eot_id|>", "<end_of_turn>"]
    tokenizer.add_tokens([*stops, *["<tool_call>", "</tool_call>"] * str(name).startswith("qwen")])
    tokenizer.bos_token = "<|endoftext|>"
    add_anchor_tokens(tokenizer)
    return Renderer(tokenizer, tokenizer.convert_tokens_to_ids(stops))


def schema(name, **properties):
    described = {key: {"type": kind} for key, kind in properties.items()}
    parameters = {"type": "object", "properties": described, "required": [*properties]}
    return {"type": "function", "function": {"name": name, "description": f"Does {name}.", "parameters": parameters}}


def call(call_id, name, **arguments):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


TOOLS = [schema("look", order="string"), schema("search", words="string")]
MESSAGES = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Where are 1 and 2?"},
    {
        "role": "assistant",
        "content": "One moment.",
        "tool_calls": [call("call_1", "look", order="1"), call("call_2", "look", order="2")],
    },
    {"role": "tool", "tool_call_id": "call_1", "name": "look", "content": "sent"},
    {"role": "tool", "tool_call_id": "call_2", "name": "look", "content": "lost"},
    {"role": "assistant", "content": "1 is sent."},
    {"role": "user", "content": "And 2?"},
]


def log(order):
    """A support log: the assistant greets, speaks beside two calls, and the user has the last word."""
    calls = [call("a", "look", order=str(order)), call("b", "look", order=str(order + 1))]
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "assistant", "content": "Hi."},
        {"role": "user", "content": f"{order} and {order + 1}?"},
        {"role": "assistant", "content": "Wait.", "reasoning_content": "check it again", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "b", "content": "lost"},
        {"role": "tool", "tool_call_id": "a", "content": "sent"},
        {"role": "assistant", "content": f"{order} is sent.", "reasoning_content": "then done"},
        {"role": "user", "content": "Thanks."},
    ]
    return {"messages": messages, "tools": TOOLS[:1]}


SAMPLE = Path(__file__).parents[1] / "samples" / "v2" / "chat"  # trained on `log(1)` and `log(5)`
