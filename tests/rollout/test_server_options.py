"""These tests cover a request's options on both routes, and the metrics."""

import json
import re
import urllib.request
from typing import Literal

import openai
import pytest
import torch
from openai.types.chat import ChatCompletion
from openai.types.responses import Response, ResponseStreamEvent
from prometheus_client.parser import text_string_to_metric_families
from pydantic import BaseModel, TypeAdapter

from hybridlink.model.agent_config import AgentConfig
from tests.support.server import cached, scripted, streamed
from tests.support.tiny import Adder, make_model

THOUGHT = "<think>so<latent></think>"
CLOCK = {"type": "function", "name": "clock", "parameters": {"type": "object", "properties": {}}, "strict": False}
TOOL = {"type": "function", "function": {"name": "clock"}}
CALL = '<tool>{"name": "clock", "arguments": {}}</tool>'


class Verdict(BaseModel):
    sure: bool
    city: Literal["Rome", "Tromsø"]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    model = make_model(tmp_path_factory.mktemp("tiny"))
    model.agent_config = AgentConfig(system_prompt="Be brief.", densities=(1, 3, 6))
    with scripted(model, [Adder()], loop_window=0) as server:
        yield server


def schema_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}


@pytest.mark.parametrize(
    ("reply", "options", "content", "end"),
    [
        ("<think>END</think>one EN two END three$", {"stop": "END"}, "one EN two ", "stop"),
        ("one abc$", {"stop": ["abcd", "bc", ""]}, "one a", "stop"),
        ("one é EN$", {"stop": ["END"]}, "one é EN", "eos"),
        ("<answer>7</answer>\n8$", {"stop": "</answer>\n"}, "<answer>7", "stop"),
        ("<answer>7 <ans</answer>$", {"extra_body": {"answer_tags": False}}, "7 <ans", "eos"),
        (
            "a<python>1+2</python><answer>3</answer>!$",
            {"stop": "!", "extra_body": {"answer_tags": False}},
            "a3",
            "stop",
        ),
    ],
)
def test_content_ends_before_a_stop_and_may_leave_out_its_tags(server, reply, options, content, end):
    server.say(reply, reply)
    (choice,) = server.chat("Q", logprobs=True, **options).choices
    assert (choice.message.content, choice.finish_reason, choice.end_reason) == (content, "stop", end)
    assert streamed([*server.chat("Q", stream=True, **options)])[0] == content
    assert bytes(byte for entry in choice.logprobs.content for byte in entry.bytes).decode().startswith(content)


def test_each_of_n_choices_is_what_its_seed_gives_alone(server):
    options = {"temperature": 1, "max_tokens": 12}
    reply = server.chat("Q", n=3, seed=5, **options)
    alone = [server.chat("Q", seed=seed, **options) for seed in (5, 6, 7)]
    texts = [single.choices[0].message.content for single in alone]
    assert [choice.message.content for choice in reply.choices] == texts and len({*texts}) == 3
    assert reply.usage.completion_tokens == sum(single.usage.completion_tokens for single in alone)
    assert reply.usage.prompt_tokens == alone[0].usage.prompt_tokens
    chunks = [*server.chat("Q", n=3, seed=5, stream=True, **options)]
    assert [streamed([chunk for chunk in chunks if chunk.choices[0].index == index])[0] for index in range(3)] == texts
    with pytest.raises(openai.BadRequestError, match="--max-requests"):
        server.chat("Q", n=9)


def test_logprobs_are_the_models(server):
    options = {"max_tokens": 8, "logprobs": True, "top_logprobs": 3, "temperature": 1, "seed": 5}
    reply, model = server.chat("Q", **options), server.engine.model
    ChatCompletion.model_validate(reply.model_dump())
    layout = model.lay_out([server.engine.sequences[-1].episode()])
    with torch.no_grad():
        logits = model.head.logits(model.hidden_of(layout)[-9:-1])
    logits[:, [*model.renderer.anchors[1:]]] = -torch.inf
    entries = reply.choices[0].logprobs.content
    given = torch.tensor([[entry.logprob, *(other.logprob for other in entry.top_logprobs)] for entry in entries])
    logprobs = logits.log_softmax(-1)
    expected = torch.cat([logprobs.gather(1, layout.ids[-8:, None]), logprobs.topk(3).values], 1)[: len(entries)]
    torch.testing.assert_close(given, expected, atol=1e-4, rtol=0)
    chunks = [chunk.choices[0].logprobs for chunk in server.chat("Q", stream=True, **options)]
    assert (
        [entry.bytes for chunk in chunks if chunk for entry in chunk.content]
        == [entry.bytes for entry in entries]
        != []
    )


@pytest.mark.parametrize("penalty", ["frequency_penalty", "presence_penalty"])
def test_a_penalty_changes_how_often_tokens_repeat(server, penalty):
    def distinct(value):
        server.chat("Q", max_tokens=30, reasoning_effort="text", **{penalty: value})
        return len(server.engine.sequences[-1].token_counts())

    assert distinct(-2) < distinct(2)


def test_a_response_format_binds_the_reply_and_leaves_thoughts_and_tools_free(server):
    server.say(*[f"{THOUGHT}<python>1+2</python><think>not JSON</think>{{"] * 8)
    messages = [{"role": "user", "content": "Q"}]
    reply = server.client.chat.completions.parse(
        model="any", messages=messages, response_format=Verdict, temperature=2, n=8, seed=0
    )
    assert (reply.usage.latent_steps, reply.usage.tool_calls) == (24, 8)
    assert len({repr(choice.message.parsed) for choice in reply.choices}) > 1
    assert all(isinstance(choice.message.parsed, Verdict) for choice in reply.choices)
    server.say('{"a": "<answer>"}$')
    reply = server.chat("Q", response_format={"type": "json_object"}, extra_body={"answer_tags": False})
    assert json.loads(reply.choices[0].message.content) == {"a": "<answer>"}
    for wrong in ("[", "<think>$", "{<think>"):
        server.say(wrong)
        with pytest.raises(openai.BadRequestError, match="allows no token"):
            server.chat("Q", response_format={"type": "json_object"})


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "text"},
        {"$ref": "#/$defs/absent"},
        {"type": "string", "pattern": "("},
        {"type": "integer", "minimum": 2, "maximum": 1},
        {"type": "array", "maxItems": 2**31 - 1},
        {"$ref": "#/$defs/0", "$defs": {f"{n}": {"items": {"$ref": f"#/$defs/{(n + 1) % 9000}"}} for n in range(9000)}},
    ],
)
def test_a_schema_that_cannot_be_enforced_costs_only_its_request(server, schema):
    server.say("ab" * 40 + "$")
    with server.chat("Q", stream=True) as other:
        with pytest.raises(openai.BadRequestError, match="JSON schema cannot be enforced"):
            server.chat("Q", response_format=schema_format(schema))
        assert streamed([*other])[0] == "ab" * 40


def test_thousands_of_messages_are_refused_from_their_start(server):
    with pytest.raises(openai.BadRequestError, match="maximum context length") as refusal:
        server.chat(*["Q", "A"] * 3000, "Q")
    assert int(re.search(r"take (\d+) tokens", refusal.value.message)[1]) < 6000


def test_hundreds_of_messages_that_fit_are_all_read(tmp_path):
    call = {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "python", "arguments": '{"a": "1"}'}}]}
    exchange = [call, {"role": "tool", "tool_call_id": "1", "content": "2"}, {"role": "user", "content": "#"}]
    with scripted(make_model(tmp_path, max_position_embeddings=8192), text_only=True) as server:
        server.post({"messages": [{"role": "user", "content": "Q"}, *exchange * 90], "max_tokens": 1})
        assert server.engine.model.renderer.decode(server.engine.sequences[-1].ids[:-1]).count("#") == 90


def test_reasoning_effort_selects_text_or_a_density(server):
    def rules(effort):
        server.chat("Q", max_tokens=1, reasoning_effort=effort)
        return server.engine.sequences[-1].rules

    assert [rules(effort).density for effort in ("high", "medium", "low", "minimal", 3)] == [1, 3, 6, 6, 3]
    assert "Thought density: 3\nBe brief." in server.engine.model.renderer.decode(server.engine.sequences[-1].ids)
    assert [rules(effort).text_only for effort in ("text", "xhigh", "high")] == [True, True, False]
    server.say("A$", "$", "$")
    server.chat("Dial", reasoning_effort="low")
    hits = [cached(server.chat("Dial", "A", "More", reasoning_effort=effort)) for effort in ("high", "low")]
    assert hits[0] == 0 < hits[1]  # The density is in the prompt.


def respond(server, reply, **options):
    server.say(reply)
    response = server.client.responses.create(model="any", **options)
    Response.model_validate(response.model_dump())
    return response


@pytest.mark.parametrize("by_id", [True, False])
def test_a_response_goes_on_through_a_function_call_from_working_memory(server, by_id):
    def after(response, given, *new):
        return {"previous_response_id": response.id, "input": [*new]} if by_id else {"input": [*given, *new]}

    shared, question = {"instructions": "Be kind.", "tools": [CLOCK]}, {"role": "user", "content": "When?"}
    first = respond(server, f"{THOUGHT}Wait.<python>1</python> More.{CALL}", input=[question], **shared)
    assert [item.type for item in first.output] == [*["reasoning", "message"] * 2, "function_call"]
    assert (first.output_text, first.status, first.usage.latent_steps) == ("Wait. More.", "completed", 3)
    result = {"type": "function_call_output", "call_id": first.output[-1].call_id, "output": "noon"}
    second = respond(server, "Noon.$", **after(first, [question, *first.output], result), **shared)
    assert second.usage.input_tokens_details.cached_tokens == len(server.engine.sequences[-2].ids) - 1
    so_far = [question, *first.output, result, *second.output]
    third = respond(server, "$", **after(second, so_far, {"role": "user", "content": "Sure?"}), **shared)
    assert third.usage.input_tokens_details.cached_tokens == second.usage.total_tokens - 1
    assert len(server.engine.sequences[-1].latents) == 3


def test_a_streamed_response_has_valid_events_that_add_up_to_it(server):
    server.say(f"{THOUGHT}Wait.{CALL}")
    events = [*server.client.responses.create(model="any", input="When?", tools=[CLOCK], stream=True, top_logprobs=1)]
    for event in events:
        TypeAdapter(ResponseStreamEvent).validate_python(event.model_dump())
    final = events[-1].response
    assert [event.sequence_number for event in events] == [*range(len(events))] and final.status == "completed"
    assert [event.item for event in events if event.type == "response.output_item.done"] == final.output

    def joined(kind):
        return "".join(event.delta for event in events if event.type == f"response.{kind}.delta")

    reasoning, message, call = final.output
    assert joined("reasoning_text") == reasoning.content[0].text and joined("function_call_arguments") == call.arguments
    assert joined("output_text") == "".join(entry.token for entry in message.content[0].logprobs) == "Wait."


def test_a_response_takes_a_format_a_limit_and_a_forced_call(server):
    server.say("{")
    with server.client.responses.stream(model="any", input="Q", text_format=Verdict, reasoning={"effort": "text"}) as s:
        assert isinstance(s.get_final_response().output_parsed, Verdict)
    cut = respond(server, "abcdef", input="Q", max_output_tokens=2, store=False)
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    forced = respond(
        server, THOUGHT + CALL[:-8], input="Q", tools=[CLOCK], tool_choice={"type": "function", "name": "clock"}
    )
    assert forced.output[-1].name == "clock"
    for options, reason in [
        ({"previous_response_id": cut.id}, "is not stored"),
        ({"tools": [{"type": "web_search"}]}, "tools.0.type"),
        ({"background": True}, "`background` is not supported"),
        ({"input": [{"type": "item_reference", "id": "1"}]}, "is not stored"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "only text"),
    ]:
        with pytest.raises(openai.BadRequestError, match=reason):
            server.client.responses.create(model="any", **{"input": "Q"} | options)


def test_a_stream_that_fails_midway_says_so(server):
    server.say(f"{THOUGHT}\n\n", f"{THOUGHT}no JSON")
    endless = schema_format({"$ref": "#"})
    with pytest.raises(openai.APIError, match="JSON schema cannot be enforced"):
        streamed([*server.chat("Q", stream=True, response_format=endless, tools=[TOOL], tool_choice="none")])
    text = {"format": {"type": "json_object"}}
    *_, last = server.client.responses.create(model="any", input="Q", stream=True, text=text)
    assert (last.type, last.response.status) == ("response.failed", "failed")


def test_metrics_count_what_was_served(server):
    def scrape():
        families = text_string_to_metric_families(urllib.request.urlopen(f"{server.url}/metrics").read().decode())
        samples = [sample for family in families for sample in family.samples]
        return {(row.name.removeprefix("hybridlink_"), *row.labels.values()): row.value for row in samples}

    before = scrape()
    usage = respond(server, f"{THOUGHT}<python>1</python>{CALL}", input="Q", tools=[CLOCK]).usage
    with pytest.raises(openai.BadRequestError):
        server.chat("Q", temperature=9)
    expected = {
        ("prompt_tokens_total",): usage.input_tokens,
        ("text_tokens_total",): usage.output_tokens - 3,
        ("latent_steps_total",): 3,
        ("tool_calls_total", "server"): 1,
        ("tool_calls_total", "client"): 1,
        ("finished_choices_total", "tool_calls"): 1,
        ("refused_requests_total", "400"): 1,
        ("time_to_first_token_seconds_count",): 1,
        ("e2e_request_latency_seconds_count",): 1,
    }
    after = scrape()
    assert {key: after[key] - before.get(key, 0) for key in expected} == expected
    assert after["conversations",] == server.load()["conversations"] > 0
