"""Tests get real chat templates on tiny tokenizers here, and a conversation with tools."""

import re
from pathlib import Path

import trl
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from hybridlink.model.anchors import add_anchor_tokens
from hybridlink.model.renderer import Renderer
from tests.support.tiny import make_tokenizer


def template(name):
    return (Path(trl.__file__).parent / "chat_templates" / f"{name}.jinja").read_text()


def renderer_with(name):
    """Put one of TRL's chat templates, or None, on the tiny tokenizer."""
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
    """Make a support log: the assistant greets, speaks beside two calls, and the user has the last word."""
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


SAMPLE = Path(__file__).parents[1] / "samples" / "v2" / "chat"  # It was trained on `log(1)` and `log(5)`.


TEMPLATES = sorted(path.stem for path in (Path(trl.__file__).parent / "chat_templates").glob("*.jinja"))
_STOPS = "<|im_end|> <|eot_id|> <|eom_id|> <turn|> <|tool_response> <end_of_turn> <|return|> <|call|> <|eot|>"
_STOPS += " <|observation|> </assistant> <｜end▁of▁sentence｜>"


def byte_tokenizer(name):
    """Build a tokenizer of bytes and of a TRL template's control tokens, and return it with its stop ids."""
    text = template(name)
    tags = re.findall(r"<[|｜][^<>\s]+>|<[^<>\s|]+\|>|</?tool_call>|</?think>", text)
    stops = [stop for stop in _STOPS.split() if stop in text] + ["<|user|>"] * name.startswith("glm") + ["<eos>"]
    controls = [*dict.fromkeys([*stops, "<bos>", *tags, *["<|constrain|>"] * name.startswith("gptoss")])]
    splitter = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core = Tokenizer(models.BPE({word: index for index, word in enumerate(sorted(splitter.alphabet()))}, []))
    core.pre_tokenizer, core.decoder = splitter, decoders.ByteLevel()
    core.add_special_tokens(controls)
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token=stops[0], bos_token="<bos>", chat_template=text
    )
    return tokenizer, tokenizer.convert_tokens_to_ids(stops)
