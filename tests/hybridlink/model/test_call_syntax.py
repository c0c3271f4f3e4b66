"""Under every chat template that TRL ships, a rendered call parses back to the same name and arguments."""

import json
import random

import pytest

from hybridlink.errors import InputError
from hybridlink.markup import Call
from hybridlink.model.formats import format_of
from hybridlink.model.messages import read_messages
from hybridlink.model.renderer import Renderer
from tests.support.chat import MESSAGES, TEMPLATES, TOOLS, byte_tokenizer
from tools.base import tool_schema

# These templates take only lists of images and texts as content.
VISION = ("idefics", "llava", "smolvlm")
OWN_SYNTAX = ("gemma4", "glm", "gptoss", "laguna", "lfm2_2_5", "llama3_2", "nemotron", "qwen3")
FRAGMENTS = [
    " ",
    "    ",
    "\n",
    "\t",
    "\r\n",
    "\\",
    "\\n",
    "'",
    '"',
    "é",
    "漢",
    "a",
    "x=1",
    ",",
    ":",
    "{",
    "}",
    "[",
    ")",
]
FRAGMENTS += ["<", "&amp;", "None", "true", "12", "</tool_call>", "<|im_end|>", "<|call|>", "{{ 1 }}"]
PARAMETERS = {
    "type": "object",
    "properties": {
        "text": {"type": "string", "description": "Any text."},
        "dry-run": {"type": "boolean", "description": "A switch."},
        "count": {"anyOf": [{"type": "number"}, {"type": "null"}], "description": "A number."},
        "crate": {"$ref": "#/$defs/Crate", "description": "An object."},
        "code": {"$ref": "#/$defs/Code", "description": "Digits as a string."},
        "lines": {"type": "array", "items": {"type": "string"}, "description": "Texts."},
    },
    "$defs": {"Crate": {"type": "object"}, "Code": {"type": "string"}},
}
NAMES = ["plain", "count-jars", "shop.v2/stock", "mcp__a:b"]


def renderer_of(name):
    return Renderer(*byte_tokenizer(name))


def random_call(rng):
    def text():
        return "".join(rng.choices(FRAGMENTS, k=rng.randrange(6)))

    values = {
        "text": text(),
        "dry-run": rng.random() < 0.5,
        "count": rng.choice([None, -3, 2.5]),
        "crate": {"label": text(), "parts": [{"ok": True, "size": None}], "empty": {}},
        "code": str(rng.randrange(100)),
        "lines": [text(), text()],
    }
    return Call(rng.choice(NAMES), {key: value for key, value in values.items() if rng.random() < 0.7})


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.slow] * name.endswith("_training"))
        for name in TEMPLATES
        if not name.startswith(VISION)
    ],
)
def test_calls_round_trip(name):
    chat, rng = format_of(renderer_of(name), "chat"), random.Random(name)
    tools = [tool_schema(tool, "A tool.", PARAMETERS) for tool in NAMES]
    assert chat.syntax.own or not name.startswith(OWN_SYNTAX)
    for _ in range(12):
        calls = [random_call(rng) for _ in range(rng.randint(1, 1 + chat.parallel))]
        text = chat.renderer.decode(chat.call_ids(calls, after_words=False))
        read = chat.read(text, "", tools)
        assert as_json(read) == as_json(calls), text
    assert "\ue000" not in chat.renderer.tokenizer.decode(chat.prompt(read_messages(MESSAGES), TOOLS).ids)


def as_json(calls):
    return json.dumps([[call.tool, call.arguments] for call in calls], sort_keys=True)  # JSON tells True from 1.


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("qwen3_coder", "<tool_call>\n<function=look>\n<parameter=order>\n1</tool_call>"),
        ("glm5", "<tool_call>look<arg_key>order</arg_key>"),
        ("gemma4_v10", '<|tool_call>call:look{order:<|"|>1}<tool_call|>'),
        ("lfm2_2_5_v4", "<|tool_call_start|>[look(order=open('file'))]<|tool_call_end|>"),
        ("gptoss", " to=functions.look<|channel|>commentary json<|message|>{"),
    ],
)
def test_a_malformed_call_has_a_problem(name, text):
    (call,) = format_of(renderer_of(name), "chat").read(text, "", TOOLS)
    assert "malformed" in call.problem


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "gemma4_v10", "gptoss"])
@pytest.mark.parametrize("thinking", [False, True])
def test_template_arguments_reach_the_prompt(name, thinking):
    renderer, kwargs = renderer_of(name), {"enable_thinking": thinking, "reasoning_effort": "high"}
    expected = renderer.tokenizer.apply_chat_template(MESSAGES[:2], TOOLS, add_generation_prompt=True, **kwargs)
    assert format_of(renderer, "chat", kwargs).prompt(MESSAGES[:2], TOOLS).ids == expected["input_ids"]


def test_template_arguments_hold_after_results_and_cannot_replace_the_template():
    renderer = renderer_of("qwen3")
    prompt = format_of(renderer, "chat", {"enable_thinking": False}).prompt(MESSAGES[:5], TOOLS)
    assert renderer.decode(prompt.ids).endswith("</tool_response>\n<|im_start|>assistant\n<think>\n\n</think>\n\n")
    assert (
        not format_of(renderer_of("qwen3_thinking_2507"), "chat", {"enable_thinking": False})
        .prompt(MESSAGES[:2])
        .opens_think
    )
    with pytest.raises(InputError, match="'chat_template' cannot be set"):
        format_of(renderer, "chat", {"chat_template": "{{ 1 }}"})
