"""The server keeps the promises of OpenAI's API: its errors, input items, tool types and structured output."""

import json
import re

import httpx2
import jsonschema
import openai
import pytest
from openai.types.chat import ChatCompletion
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from hybridlink.episode import Thought
from hybridlink.model.agent_config import AgentConfig
from hybridlink.model.checkpoint import load_model
from rollout.server.store import Store
from tests.support.chat import SAMPLE
from tests.support.damage import damaged
from tests.support.server import scripted, streamed
from tests.support.tiny import Adder, make_model

THOUGHT = "<think>so<latent></think>"
CLOCK = {"type": "function", "name": "clock", "parameters": {"type": "object", "properties": {}}, "strict": False}
PATCH = {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "regex", "definition": "[+-].*"}}
SHOP = {"type": "namespace", "name": "shop", "description": "The shop.", "tools": [CLOCK, PATCH]}
VERDICT = {"type": "object", "properties": {"sure": {"type": "boolean"}}, "required": ["sure"]}
VERDICT |= {"additionalProperties": False}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    model = make_model(tmp_path_factory.mktemp("tiny"), max_position_embeddings=2048)
    model.agent_config = AgentConfig(system_prompt="Be brief.")
    with scripted(model, [Adder()], loop_window=0, max_body=4 << 20) as server:
        yield server


def written(name, **arguments):
    return f"<tool>{json.dumps({'name': name, 'arguments': arguments})}</tool>"


def respond(server, reply, **options):
    server.say(reply)
    response = server.client.responses.create(model="any", **options)
    Response.model_validate(response.model_dump())
    return response


def last_prompt(server):
    return server.engine.model.renderer.decode(server.engine.sequences[-1].request.prompt.ids)


@pytest.mark.parametrize("folder", [SAMPLE.parents[1] / "v1" / "run", SAMPLE])
def test_a_sample_checkpoint_with_its_tools_gives_valid_json_or_runs_out(folder):
    wanted = {"type": "json_schema", "json_schema": {"name": "verdict", "schema": VERDICT}}
    with scripted(load_model(folder, "cpu"), [Adder()], budget=100, max_requests=16) as server:
        choices = server.chat("What is 3 plus 4?", response_format=wanted, n=16, temperature=1, seed=0).choices
    finished = [choice for choice in choices if choice.finish_reason != "length"]
    assert finished
    for choice in finished:
        jsonschema.validate(json.loads(choice.message.content), VERDICT)


def test_under_a_response_format_a_call_must_close_and_a_string_may_quote_one(server):
    server.say("<python>1+2$")
    with pytest.raises(openai.BadRequestError, match="allows no token"):
        server.chat("Q", response_format={"type": "json_object"})
    server.say("<answer>" + (reply := '{"code": "<python>1+2</python><result><answer>"}') + "$")
    (choice,) = server.chat("Q", response_format={"type": "json_object"}).choices
    assert (choice.message.content, choice.finish_reason) == (reply, "stop")


def test_half_a_character_in_a_think_block_stays_out_of_the_content(server):
    renderer = server.engine.model.renderer
    server.say([renderer.think, renderer.encode("€")[0], *renderer.encode("</think>{}"), renderer.end_of_turn])
    message = server.chat("Q", response_format={"type": "json_object"}).choices[0].message
    assert (message.content, message.reasoning_content) == ("{}", "\ufffd")


def test_an_overflow_has_the_code_and_the_words_that_clients_look_for(server):
    first = respond(server, written("clock"), input="When?", tools=[CLOCK])
    result = {"type": "function_call_output", "call_id": first.output[-1].call_id, "output": "x" * 3000}
    for options in ({"input": "x" * 3000}, {"input": [result], "previous_response_id": first.id}):
        with pytest.raises(openai.BadRequestError, match="maximum context length is 2048 tokens") as refusal:
            server.client.responses.create(model="any", **options)
        assert refusal.value.code == "context_length_exceeded"


def test_thousands_of_tools_are_refused_from_their_start(server):
    tools = [{"type": "function", "function": {"name": f"tool{number}"}} for number in range(25_000)]
    with pytest.raises(openai.BadRequestError, match="maximum context length") as refusal:
        server.chat("Q", extra_body={"tools": tools})
    assert int(re.search(r"take (\d+) tokens", refusal.value.message)[1]) < 25_000


def test_a_stored_response_and_its_items_belong_to_their_user(server):
    question = {"role": "user", "content": "When?"}
    first = respond(server, f"{THOUGHT}Wait.{written('clock')}", input=[question], tools=[CLOCK], user="ann")
    result = {"type": "function_call_output", "call_id": first.output[-1].call_id, "output": "noon"}
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    for options in ({"input": [question, *references, result]}, {"input": [result], "previous_response_id": first.id}):
        assert respond(server, "Noon.$", user="ann", **options).output_text == "Noon."
        assert len(server.engine.sequences[-1].latents) == 3
        for stranger in ({"user": "bob"}, {}, {"user": "ann", "extra_headers": {"Authorization": "Bearer other"}}):
            with pytest.raises(openai.BadRequestError, match="is not stored"):
                server.client.responses.create(model="any", **options, **stranger)


def test_stored_responses_are_bounded_in_bytes(server):
    with scripted(server.engine.model, max_stored_bytes=6000, stored_responses=100) as small:
        responses = [respond(small, "A$", input=letter * 500) for letter in "abc"]
        assert respond(small, "B$", input="More", previous_response_id=responses[-1].id).output_text == "B"
        with pytest.raises(openai.BadRequestError, match="is not stored"):
            small.client.responses.create(model="any", input="More", previous_response_id=responses[0].id)


def test_a_store_counts_a_shared_part_once_and_keeps_the_rest_when_a_value_is_too_large():
    store, shared = Store(10, len), "abcdef"
    store.put(1, "first", [shared])
    store.put(2, "second", [shared, "gh"])
    store.put(3, "huge", ["x" * 11])
    assert (store.get(2), store.get(1), store.get(3), store.nbytes) == ("second", "first", None, 8)
    store.put(4, "third", ["ijkl"])
    assert (store.get(2), store.get(1), store.nbytes) == (None, "first", 10)


@pytest.mark.parametrize(
    ("name", "arguments", "expected"),
    [
        ("patch", {"input": "+a\n"}, {"type": "custom_tool_call", "name": "patch", "input": "+a\n"}),
        ("shop.clock", {}, {"type": "function_call", "namespace": "shop", "name": "clock", "arguments": "{}"}),
        ("shop.patch", {"input": "-b"}, {"type": "custom_tool_call", "namespace": "shop", "name": "patch"}),
    ],
)
def test_custom_and_namespaced_tools_are_called_and_answered(server, name, arguments, expected):
    server.say(THOUGHT + written(name, **arguments))
    question, tools = {"role": "user", "content": "Go."}, [PATCH, SHOP]
    events = [*server.client.responses.create(model="any", input=[question], tools=tools, stream=True)]
    for event in events:
        TypeAdapter(ResponseStreamEvent).validate_python(event.model_dump())
    *_, call = output = events[-1].response.output
    assert expected.items() <= call.model_dump().items() and "[+-].*" in last_prompt(server)
    result = {"type": f"{call.type}_output", "call_id": call.call_id, "output": "done"}
    respond(server, "Ok$", input=[question, *output, result], tools=tools)
    assert len(server.engine.sequences[-1].latents) == 3


def test_a_chat_takes_a_custom_tool(server):
    server.say(THOUGHT + written("patch", input="+a"), "Ok$")
    tools = [{"type": "custom", "custom": {"name": "patch"}}]
    message = ChatCompletion.model_validate(server.chat("Go.", tools=tools).model_dump()).choices[0].message
    assert message.tool_calls[0].custom.input == "+a"
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "done"}
    server.client.chat.completions.create(model="any", messages=[{"role": "user", "content": "Go."}, message, result])
    assert len(server.engine.sequences[-1].latents) == 3


def test_allowed_tools_limit_what_the_model_may_call(server):
    def choice(mode):
        return {"type": "allowed_tools", "mode": mode, "tools": [{"type": "function", "name": "clock"}]}

    options = {"input": "Go.", "tools": [CLOCK, PATCH]}
    free = respond(server, written("patch", input="+") + written("clock"), tool_choice=choice("auto"), **options)
    assert free.output[-1].name == "clock" and "no such tool" in free.output[0].content[0].text
    assert respond(server, "<", tool_choice=choice("required"), **options).output[-1].name == "clock"
    tools = [{"type": "function", "function": {"name": name}} for name in ("date", "clock")]
    server.say("<")
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": tools[1:]}}
    assert (
        server.chat("Go.", tools=tools, tool_choice=allowed).choices[0].message.tool_calls[0].function.name == "clock"
    )


def test_a_top_p_of_zero_is_greedy_and_text_parts_stay_apart(server):
    parts = [{"type": "text", "text": text} for text in ("Context: 12", "7 apples?")]
    assert server.chat(parts, max_tokens=9, temperature=2, top_p=0).choices == server.chat(parts, max_tokens=9).choices
    assert "Context: 12\n7 apples?" in last_prompt(server)


def test_the_line_breaks_after_a_think_block_are_no_content(server):
    server.say("<think>so</think>\n\nA\n\nB$", "\nA$")
    assert [server.chat("Q").choices[0].message.content for _ in range(2)] == ["A\n\nB", "\nA"]


def test_an_unreadable_thought_is_marked(server):
    server.say(f"{THOUGHT}A$")  # The link is untrained, so its vectors are near no token.
    assert server.chat("Q").choices[0].message.reasoning_content == "so[unreadable]"


@pytest.mark.parametrize(
    "options",
    [
        {"reasoning_effort": "none"},
        {"extra_body": {"enable_thinking": False}},
        {"extra_body": {"chat_template_kwargs": {"enable_thinking": False}}},
    ],
)
def test_thinking_can_be_turned_off(trained, options):
    with scripted(load_model(trained, "cpu"), budget=30) as server:
        assert server.chat("What is 3 plus 4?", **options).usage.completion_tokens_details.reasoning_tokens == 0
        assert last_prompt(server).endswith("<think>\n\n</think>\n\n")
        assert server.chat("What is 3 plus 4?").usage.completion_tokens_details.reasoning_tokens > 0


def test_merged_thoughts_are_shown_exactly_and_effort_sets_their_confidence(lookahead):
    model = load_model(lookahead, "cpu")
    with scripted(model, [Adder()], budget=100, span={}) as server:
        reply = server.chat("What is 3 plus 4?", extra_body={"confidence": 0.5})
        episode, usage = server.engine.sequences[-1].episode(), reply.usage
        reasoning = reply.choices[0].message.reasoning_content
        assert reasoning == "Plan: add 3 plus 4<python>print(3+4)</python><result>7</result>then check it again"
        assert all(model.renderer.decode(thought.ids) in reasoning for thought in episode.of_type(Thought))
        assert (
            streamed([*server.chat("What is 3 plus 4?", stream=True, extra_body={"confidence": 0.5})])[1] == reasoning
        )
        assert usage.completion_tokens == usage.text_tokens + usage.latent_steps == episode.kv_positions
        assert usage.forward_passes == episode.forward_passes < usage.completion_tokens
        assert usage.merged_tokens == episode.merged_tokens > usage.latent_steps

        confidences = []
        for effort in ("minimal", "low", "medium", "high", "xhigh", "max"):
            usage = server.chat("What is 3 plus 4?", reasoning_effort=effort).usage
            confidences.append(server.engine.sequences[-1].rules.confidence)
        assert confidences == sorted({*confidences}) and confidences[2] == model.agent_config.confidence
        assert usage.merged_tokens == usage.latent_steps > 0


ADD = {"name": "add", "parameters": VERDICT | {"properties": {"sure": {"type": "string", "enum": ["a"]}}}}
CALLED = {"id": "1", "type": "function", "function": {"name": "add", "arguments": '{"sure": "a"}'}}
BODIES = {
    "chat/completions": {
        "messages": [
            {"role": "user", "content": [{"type": "text", "text": "Hi"}]},
            {"role": "assistant", "tool_calls": [CALLED]},
            {"role": "tool", "tool_call_id": "1", "content": "3"},
        ],
        "tools": [{"type": "function", "function": ADD}],
        "tool_choice": {"type": "function", "function": {"name": "add"}},
        "chat_template_kwargs": {"enable_thinking": True},
    },
    "responses": {
        "input": [
            {"role": "user", "content": "Hi"},
            {"type": "function_call", "call_id": "1", "name": "clock", "namespace": "shop", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "1", "output": "3"},
        ],
        "tools": [SHOP],
        "text": {"format": {"type": "json_schema", "name": "verdict", "schema": VERDICT}},
        "reasoning": {"effort": "text"},
    },
}


@pytest.mark.parametrize("route", BODIES)
def test_a_damaged_request_is_answered_or_is_the_clients_error(server, route):
    server.say()
    limits = {"max_tokens": 1, "max_output_tokens": 1}
    with httpx2.Client(base_url=f"{server.url}/v1", timeout=60) as client:
        replies = [(client.post(route, json=body | limits), body) for body in damaged(BODIES[route])]
    assert [(reply.text, body) for reply, body in replies if reply.status_code >= 500] == []
    assert {200, 400} <= {reply.status_code for reply, _ in replies}
