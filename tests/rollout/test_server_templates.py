"""The server understands what today's open models write, under their own chat templates."""

import contextlib
import json

import pytest
from transformers import AutoConfig, AutoModelForCausalLM

from hybridlink.data.trajectories import Trajectory, gold_episode
from hybridlink.episode import Text, Thought
from hybridlink.model.checkpoint import load_model, load_renderer
from hybridlink.model.messages import reply_text
from tests.support.chat import byte_tokenizer, call
from tests.support.server import cached, scripted, streamed
from tests.support.tiny import FAMILIES
from tools.base import tool_schema

PARAMETERS = {
    "type": "object",
    "properties": {"text": {"type": "string"}, "shelf": {"type": "integer"}, "crate": {"$ref": "#/$defs/Crate"}},
    "$defs": {"Crate": {"type": "object"}},
}
TOOLS = [tool_schema(name, "A tool.", PARAMETERS) for name in ("note", "count-boxes")]
QUESTION = {"role": "user", "content": "Well?"}
XML = "<tool_call>\n<function=note>\n<parameter={}>\n{}\n</parameter>\n</function>\n</tool_call><|im_end|>"
ANALYSIS = "<|channel|>analysis<|message|>Two of six.<|end|><|start|>assistant"
FINAL = "<|channel|>final<|message|>"
THOUGHT = "<|channel>thought\nTwo of six.<channel|>"


def make_plain(folder, template):
    tokenizer, stops = byte_tokenizer(template)
    ids = {"bos_token_id": tokenizer.bos_token_id, "pad_token_id": stops[0], "eos_token_id": stops}
    sizes = FAMILIES["llama"] | {"max_position_embeddings": 4096, "vocab_size": len(tokenizer)}
    AutoModelForCausalLM.from_config(AutoConfig.for_model("llama", **ids, **sizes)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@contextlib.contextmanager
def saying(folder, template, *replies, new_link=False):
    with scripted(load_model(make_plain(folder, template), "cpu", new_link=new_link)) as server:
        server.say(*replies)
        yield server


def ask(server, messages=(QUESTION,), **options):
    return server.client.chat.completions.create(model="any", messages=[*messages], **{"tools": TOOLS} | options)


@pytest.mark.parametrize(
    ("template", "reply", "name", "arguments"),
    [
        (
            "gemma4_v10",
            '<|tool_call>call:note{text:<|"|>a b<|"|>}<tool_call|><|tool_response>',
            "note",
            {"text": "a b"},
        ),
        (
            "gemma4_v5",
            f"{THOUGHT}<|tool_call>call:count-boxes{{shelf:3}}<tool_call|><turn|>",
            "count-boxes",
            {"shelf": 3},
        ),
        ("qwen3_coder", XML.format("text", "    x += 1\n"), "note", {"text": "    x += 1\n"}),
        ("qwen3_coder", XML.format("crate", '{"full": true}'), "note", {"crate": {"full": True}}),
        ("llama3_1", '<|python_tag|>{"name": "note", "parameters": {"text": "a"}}<|eom_id|>', "note", {"text": "a"}),
        ("lfm2_2_5_v4", "<|tool_call_start|>[note(text='a\\nb')]<|tool_call_end|>$", "note", {"text": "a\nb"}),
        ("gptoss", f"{ANALYSIS} to=functions.note<|channel|>commentary json<|message|>{{}}<|call|>", "note", {}),
        (
            "gptoss",
            f'{ANALYSIS}<|channel|>commentary to=functions.note <|constrain|>json<|message|>{{"shelf": 1}}<|call|>',
            "note",
            {"shelf": 1},
        ),
    ],
)
def test_a_call_reaches_the_client_as_it_was_meant(tmp_path, template, reply, name, arguments):
    with saying(tmp_path, template, reply, "Done.$") as server:
        message = ask(server).choices[0].message
        (made,) = message.tool_calls
        assert (message.content, made.function.name, json.loads(made.function.arguments)) == (None, name, arguments)
        assert message.reasoning_content == "Two of six." * ("Two of six." in reply)
        second = ask(server, [QUESTION, message, {"role": "tool", "tool_call_id": made.id, "content": "4"}])
        assert second.choices[0].message.content == "Done." and second.usage.prompt_tokens_details.cached_tokens
        assert "<|eom_id|><|eot_id|>" not in server.engine.model.renderer.tokenizer.decode(
            server.engine.sequences[-1].ids
        )


@pytest.mark.parametrize("template", ["gemma4_v5", "gptoss"])
def test_a_history_with_a_result_is_the_templates_own(tmp_path, template):
    asked = {"role": "assistant", "content": "", "tool_calls": [call("a", "note", text="jam")]}
    messages = [QUESTION, asked, {"role": "tool", "tool_call_id": "a", "name": "note", "content": "4"}]
    if template == "gptoss":
        messages = [QUESTION, {"role": "assistant", "content": "Yes."}, QUESTION]
    with saying(tmp_path, template, "Four.$") as server:
        ask(server, messages)
        expected = server.engine.model.renderer.tokenizer.apply_chat_template(
            messages, TOOLS, add_generation_prompt=True
        )
        assert server.engine.sequences[-1].request.prompt.ids == expected["input_ids"]


@pytest.mark.parametrize(("template", "start"), [("gptoss", ANALYSIS + FINAL), ("gemma4_v5", THOUGHT)])
def test_a_reasoning_channel_is_reasoning(tmp_path, template, start):
    with saying(tmp_path, template, *[f"{start}Twelve.$"] * 2, f'{start}{{"a": 1}}$') as server:
        message = server.chat("Well?", stop="six").choices[0].message
        assert [message.content, message.reasoning_content] == ["Twelve.", "Two of six."]
        assert streamed([*server.chat("Well?", stream=True)]) == ["Twelve.", "Two of six."]
        episode = server.engine.sequences[-1].episode()
        assert (episode.output, reply_text(episode)) == ("<think>Two of six.</think>Twelve.", "Twelve.")
        assert ask(server, response_format={"type": "json_object"}).choices[0].message.content == '{"a": 1}'


@pytest.mark.parametrize(
    ("template", "before", "after"),
    [
        ("gptoss", "<think><|channel|>analysis<|message|>So<latent>", f"</think><|end|><|start|>assistant{FINAL}Ten."),
        ("gemma4_v5", "<think><|channel>thought\nSo<latent>", "</think><channel|>Ten."),
    ],
)
def test_a_span_lives_in_the_reasoning_channel(tmp_path, template, before, after):
    with saying(tmp_path, template, f"{before}{after}$", new_link=True) as server:
        reply, renderer = server.chat("Well?"), server.engine.model.renderer
        generated = server.engine.sequences[-1].episode()
    assert (reply.choices[0].message.content, reply.usage.latent_steps) == ("Ten.", 3)
    assert generated.output == "<think>So<latent></latent></think>Ten."
    rounds = [{"assistant": "<think>So<latent>add</latent></think>Ten."}]
    row = Trajectory(format_version=2, format="chat", turns=[{"question": "Well?", "rounds": rounds}])
    gold = gold_episode(row, renderer, None, text_only=False)
    assert [text.ids for text in gold.of_type(Text)] == [text.ids for text in generated.of_type(Text)]
    assert renderer.decode(next(gold.of_type(Thought)).ids) == "add"
    renderer.tokenizer.save_pretrained(tmp_path)
    assert load_renderer(tmp_path)[0].channel == renderer.channel


def test_an_earlier_call_with_broken_json_does_not_end_the_conversation(tmp_path):
    broken = {"id": "a", "type": "function", "function": {"name": "note", "arguments": '{"text": "ja'}}
    result = {"role": "tool", "tool_call_id": "a", "content": "That was cut off."}
    with saying(tmp_path, "qwen2_5", "Again.$") as server:
        reply = ask(server, [QUESTION, {"role": "assistant", "tool_calls": [broken]}, result])
    assert reply.choices[0].message.content == "Again."


def test_a_requests_template_arguments_reach_every_turn(tmp_path):
    options = {"extra_body": {"chat_template_kwargs": {"enable_thinking": False}}}
    with saying(tmp_path, "qwen3", "Yes.$", "No.$") as server:
        server.chat("Well?", **options)
        assert cached(server.chat("Well?", "Yes.", "Sure?", **options))
        text = server.engine.model.renderer.decode(server.engine.sequences[-1].ids)
    assert text.count("<|im_start|>assistant\n<think>\n\n</think>\n\n") == 2
