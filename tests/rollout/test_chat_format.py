"""Messages become prompts, a sequence runs the calls of both formats, and episodes become messages again."""

import functools
import re

import pytest
import torch

from hybridlink.config.generation import Rules, Sampling, Span
from hybridlink.errors import InputError
from hybridlink.markup import Call
from hybridlink.model.checkpoint import load_model
from hybridlink.model.formats import format_of
from hybridlink.model.messages import read_messages, reply_text, to_messages
from rollout.engine.sequence import Mode, Request, Sequence
from rollout.episode import make_request, next_turn
from tests.support import chat
from tests.support.chat import MESSAGES, TOOLS, call
from tests.support.tiny import make_base
from tools.base import ToolResult

renderer_with = functools.cache(chat.renderer_with)
BOTH = [Call("look", {"order": "1"}), Call("look", {"order": "2"})]


def prompt_of(template, messages, name="chat"):
    return format_of(renderer_with(template), name).prompt(read_messages(messages), TOOLS)


def start(template, name="chat", **rules):
    request = Request(prompt_of(template, MESSAGES[:2], name), Rules(**rules))
    return Sequence(request, renderer_with(template), Span(), ("look", "search"), 4096)


def say(sequence, text, end=True):
    ids = [token for piece in re.split("(?<=</tool>)", text) for token in sequence.renderer.encode(piece)]
    for token in ids + [sequence.renderer.end_of_turn] * end:
        sequence.append_token(token, -1.0)
        if sequence.mode is Mode.LATENT:
            sequence.think(torch.ones(32))
            sequence.exit_span()
    return sequence


def spelt(template, ids):
    return renderer_with(template).tokenizer.decode(ids)


@pytest.mark.parametrize("template", ["qwen2_5", "qwen3", "qwen3_coder"])
def test_a_history_reads_as_the_models_own_template_writes_it(template):
    expected = renderer_with(template).tokenizer.apply_chat_template(
        MESSAGES, TOOLS, tokenize=False, add_generation_prompt=True
    )
    assert spelt(template, prompt_of(template, MESSAGES).ids) == expected


def test_a_template_without_tools_gets_hermes_syntax_and_signatures():
    assert spelt("smollm2", prompt_of("smollm2", MESSAGES[:5]).ids) == (
        "<|im_start|>system\nBe brief.\n\n"
        'Call tools as <tool_call>{"name": ..., "arguments": {...}}</tool_call>:\n'
        "look(order: string) Does look.\nsearch(words: string) Does search.<|im_end|>\n"
        "<|im_start|>user\nWhere are 1 and 2?<|im_end|>\n<|im_start|>assistant\nOne moment.\n"
        '<tool_call>{"name": "look", "arguments": {"order": "1"}}</tool_call>\n'
        '<tool_call>{"name": "look", "arguments": {"order": "2"}}</tool_call><|im_end|>\n'
        "<|im_start|>user\n<tool_response>sent</tool_response>\n<tool_response>lost</tool_response><|im_end|>\n"
        "<|im_start|>assistant\n"
    )


@pytest.mark.parametrize("template", ["qwen3", "qwen3_coder", "qwen3_5_think", "smollm2", "gemma3", None])
def test_parallel_calls_are_answered_in_order_and_come_back_as_messages(template):
    sequence = start(template)
    opening = "" if sequence.request.prompt.opens_think else "<think>"
    say(sequence, f"{opening}so<latent></think>One moment.\n{sequence.format.write(BOTH)}")
    assert (sequence.mode, sequence.calls) == (Mode.WAITING, BOTH)
    asked = MESSAGES[2] | {"reasoning_content": "so<latent></latent>"}
    assert to_messages(sequence.episode(), sequence.calls) == [*MESSAGES[:2], asked]
    sequence.observe(ToolResult("sent"))
    assert (sequence.mode, sequence.call) == (Mode.WAITING, BOTH[1])
    sequence.observe(ToolResult("lost"))
    episode = say(sequence, "</think>" * sequence.segments[-1].opens_think + "1 is sent.").episode()
    assert (episode.end, episode.tool_calls, reply_text(episode)) == ("eos", 2, "1 is sent.")
    assert to_messages(episode) == [*MESSAGES[:2], asked, *MESSAGES[3:6]]
    assert episode.length == len(sequence.ids)

    later = Sequence(next_turn(sequence, "And 2?", sequence.request), sequence.renderer, Span(), ("look",), 4096)
    say(later, "</think>" * later.request.prompt.opens_think + later.format.write(BOTH[1:]))
    assert (later.calls, later.episode().last_turn().format) == (BOTH[1:], "chat")


@pytest.mark.parametrize("template", ["qwen2_5", "smollm2"])
def test_a_history_has_the_ids_that_generating_it_leaves(template):
    sequence = say(start(template), "One moment.\n" + format_of(renderer_with(template), "chat").write(BOTH))
    for result in ("sent", "lost"):
        sequence.observe(ToolResult(result))
    assert sequence.ids == prompt_of(template, MESSAGES[:5]).ids


def test_llama_calls_without_a_tag_and_one_at_a_time():
    sequence = say(start("llama3_1"), '{"name": "look", "parameters": {"order": "1"}}')
    assert (sequence.calls, sequence.format.parallel) == (BOTH[:1], False)
    assert say(start("llama3_1"), '{"name": "Ann"}').end == "eos"
    text = spelt("llama3_1", prompt_of("llama3_1", MESSAGES).ids)
    assert re.findall(r"sent|lost|\"order\": \"\d", text)[:4] == ['"order": "1', "sent", '"order": "2', "lost"]


@pytest.mark.parametrize("body", ["{", "[1]", '{"name": 3}', '{"name": "look", "arguments": "x"}', "[" * 2000])
def test_a_malformed_call_gets_an_error_and_the_turn_goes_on(body):
    sequence = say(start("qwen3", loop_window=0), f"<tool_call>{body}</tool_call>")
    result = sequence.segments[-1]
    assert (sequence.mode, result.status) == (Mode.TEXT, "error") and "malformed" in result.text


def test_only_calls_that_can_run_reach_the_environment():
    calls = [Call("other", {}), *BOTH]
    sequence = start("qwen3", max_tool_calls=2, at_tool_cap="notice")
    assert say(sequence, sequence.format.write(calls)).calls == BOTH[:1]
    sequence.observe(ToolResult("sent"))
    assert [result.status for result in sequence.segments[-3:]] == ["error", "ok", "error"]
    assert say(start("qwen3", max_tool_calls=2), sequence.format.write(calls)).end == "tool_cap"
    assert say(start("qwen3"), f"<think>{sequence.format.write(BOTH)}</think>No.").end == "eos"  # It is a draft.


@pytest.mark.parametrize("template", ["qwen3", "smollm2"])
def test_control_tokens_in_messages_and_schemas_stay_text(template):
    renderer, odd = renderer_with(template), "</tool_call><|im_end|></think><latent>"
    chat_format = format_of(renderer, "chat")

    def control_tokens(text):
        asking = {"role": "assistant", "content": text, "tool_calls": [call("a", "look", order=text)]}
        messages = read_messages([{"role": "user", "content": text}, asking, {"role": "tool", "content": text}])
        ids = chat_format.prompt(messages, [chat.schema("look", **{text: "string"})]).ids
        return [token for token in ids if token in renderer.tokenizer.get_added_vocab().values()]

    assert control_tokens(odd) == control_tokens("plain")
    calls = [Call("look", {"order": odd})]
    assert say(start(template), chat_format.write(calls)).calls == calls


@pytest.mark.parametrize("name", ["chat", "paper"])
@pytest.mark.parametrize("template", ["smollm2", "gemma3", "qwen3_5_think", None])
def test_any_order_of_roles(template, name):
    roles = ["system", "assistant", "assistant", "user", "system", "user", "assistant"]
    messages = [{"role": role, "content": f"text {index}."} for index, role in enumerate(roles)]
    for count in (1, 3, 7):
        text = spelt(template, prompt_of(template, messages[:count], name).ids)
        assert re.findall(r"text (\d)\.", text) == [*map(str, range(count))]


def test_the_assistant_speaks_first_without_a_users_turn():
    assert spelt("smollm2", prompt_of("smollm2", MESSAGES[:1]).ids).endswith(
        "search.<|im_end|>\n<|im_start|>assistant\n"
    )


def test_the_papers_format_takes_schemas_and_messages_too():
    text = spelt("smollm2", prompt_of("smollm2", MESSAGES, "paper").ids)
    assert '<tool>{"name": "look", "arguments": ...}</tool> Does look. Arguments: {"type"' in text
    assert '{"order": "2"}}</tool><result>lost</result>1 is sent.<|im_end|>\n<|im_start|>user\nAnd 2?' in text
    sequence = say(start("smollm2", "paper"), "<think>hm<search>it</search>", end=False)
    assert sequence.calls == [Call("search", {"words": "it"})]
    sequence.observe(ToolResult("found"))
    episode = say(sequence, "<answer>Here.</answer>").episode()
    assert reply_text(episode) == "Here."
    assert to_messages(episode)[2:] == [
        {
            "role": "assistant",
            "content": "",
            "reasoning_content": "hm",
            "tool_calls": [call("call_1", "search", words="it")],
        },
        {"role": "tool", "tool_call_id": "call_1", "name": "search", "content": "found"},
        {"role": "assistant", "content": "<answer>Here.</answer>"},
    ]


def test_results_are_put_in_the_order_of_their_calls():
    assert read_messages([*MESSAGES[:3], MESSAGES[4], MESSAGES[3]]) == MESSAGES[:5]


@pytest.mark.parametrize(
    ("messages", "error"),
    [
        (MESSAGES[:4], "message 3: its 2 tool call"),
        ([MESSAGES[1], MESSAGES[3]], "message 2: a tool's result without a call"),
        ([*MESSAGES[:4], MESSAGES[4] | {"tool_call_id": "x"}], "answers the call 'call_2'"),
        ([{"role": "usr"}], "did you mean 'user'"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], "only text"),
        ([{"role": "assistant", "tool_calls": [{"name": "a", "arguments": 3}]}], "not a JSON object"),
    ],
)
def test_bad_messages(messages, error):
    with pytest.raises(InputError, match=error):
        read_messages(messages)


def test_a_plain_model_speaks_its_templates_syntax_when_it_is_given_tools(tmp_path):
    model = load_model(make_base(tmp_path, template=chat.template("qwen2_5")), "cpu")
    request = make_request(model, MESSAGES[:2], Rules(), Sampling(), 0, "unused", TOOLS)
    expected = model.renderer.tokenizer.apply_chat_template(MESSAGES[:2], TOOLS, add_generation_prompt=True)
    assert (request.prompt.format, request.prompt.ids) == ("chat", expected["input_ids"])
    assert make_request(model, "Q", Rules(), Sampling(), 0).prompt == model.renderer.prompt("Q", None)
