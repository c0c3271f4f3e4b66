"""A client's own tools end a response, and its conversation goes on from the right memory."""

import itertools
import json

import jsonschema
import openai
import pytest
import torch
from transformers import AutoTokenizer

from hybridlink.episode import Observation, Thought
from hybridlink.model.agent_config import AgentConfig
from hybridlink.model.checkpoint import load_model
from tests.support.chat import template
from tests.support.server import cached, scripted
from tests.support.tiny import make_base, make_model
from tests.support.uncached import assert_equals_uncached
from tools.base import ToolResult

THOUGHT = "<think>so<latent></think>"
QUESTION = [{"role": "user", "content": "Weather?"}]


def tool(name, **properties):
    parameters = {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}
    return {"type": "function", "function": {"name": name, "description": "Looks.", "parameters": parameters}}


TOOLS = [tool("weather", city={"enum": ["Rome", "Oslo"]}), tool("clock", utc={"type": "boolean"})]


class Tickets:
    """This tool of the server never gives the same result twice."""

    name, description = "python", "draws a ticket"

    def __init__(self):
        self.numbers = itertools.count(1000)

    def __call__(self, argument):
        return ToolResult(f"ticket {next(self.numbers)}")


def written(form, name, **arguments):
    call = json.dumps({"name": name, "arguments": arguments})
    return f"<tool>{call}</tool>" if form == "paper" else f"<tool_call>{call}</tool_call>"


def server_for(tmp_path_factory, form, **options):
    model = make_model(tmp_path_factory.mktemp("tiny"), max_position_embeddings=2048)
    model.agent_config = AgentConfig(format=form, system_prompt="Be brief.")
    return scripted(model, [Tickets()], budget=600, **options)


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    with server_for(tmp_path_factory, "paper") as paper, server_for(tmp_path_factory, "chat") as chat:
        yield {"paper": paper, "chat": chat}


def ask(server, messages, *replies, **options):
    server.say(*replies)
    return server.client.chat.completions.create(model="any", messages=messages, **{"tools": TOOLS} | options)


def calls(message):
    return [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls or ()]


def with_results(reply, *results):
    message = reply.choices[0].message
    answers = zip(message.tool_calls, results, strict=True)
    return [*QUESTION, message, *({"role": "tool", "tool_call_id": call.id, "content": text} for call, text in answers)]


def seen(server):
    """Return the tool results in the memory of the last request."""
    return [result.text for result in server.engine.sequences[-1].episode().of_type(Observation)]


@pytest.mark.parametrize("form", ["paper", "chat"])
def test_latent_memory_lasts_through_the_clients_call(servers, form):
    server = servers[form]
    first = ask(server, QUESTION, f"{THOUGHT}Wait.{written(form, 'weather', city='Rome')}$")
    (choice,), before = first.choices, server.engine.sequences[-1]
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", "Wait.")
    assert calls(choice.message) == [("weather", {"city": "Rome"})]
    assert "weather" not in choice.message.reasoning_content

    computed = server.engine.core.positions_computed
    second = ask(server, with_results(first, "sunny"), "Sun.$", max_tokens=9)
    after = server.engine.sequences[-1]
    assert (second.choices[0].message.content, second.choices[0].message.reasoning_content) == ("Sun.", "")
    assert cached(second) == first.usage.total_tokens - 1 and seen(server) == ["<result>sunny</result>"]
    assert second.usage.total_tokens == len(after.ids)
    assert (first.usage.latent_steps, second.usage.latent_steps) == (3, 0)
    assert server.engine.core.positions_computed - computed == len(after.ids) - 1 - cached(second)
    assert torch.equal(*(next(turn.episode().of_type(Thought)).latents for turn in (before, after)))

    # A retry, with another result and without the tools, goes on from the same thoughts.
    again = ask(server, with_results(first, "rain"), "A$", "B$", n=2, tools=openai.omit)
    assert [choice.message.content for choice in again.choices] == ["A", "B"]
    assert seen(server) == ["<result>rain</result>"] and len(server.engine.sequences[-1].latents) == 3
    ask(server, with_results(first, "snow"), max_tokens=3)
    assert_equals_uncached(server.engine.model, server.engine.sequences[-1].episode())
    later = [*with_results(first, "sunny"), second.choices[0].message, {"role": "user", "content": "Thanks"}]
    assert ask(server, later, "$").usage.prompt_tokens > len(after.ids) and seen(server) == ["<result>sunny</result>"]


def test_parallel_calls_stream_and_mix_with_the_servers(servers):
    server = servers["chat"]
    wanted = [("weather", {"city": "Rome"}), ("python", {"code": "1"}), ("absent", {}), ("weather", {"city": "Oslo"})]
    server.say("\n".join(written("chat", name, **arguments) for name, arguments in wanted) + "$")
    with server.client.chat.completions.stream(model="any", messages=QUESTION, tools=TOOLS) as stream:
        first = stream.get_final_completion()
    assert calls(first.choices[0].message) == [wanted[0], wanted[3]] and first.choices[0].finish_reason == "tool_calls"
    *head, rome, oslo = with_results(first, "warm", "cold")
    second = ask(server, [*head, oslo, rome], "Ok$")
    warm, ticket, absent, cold = seen(server)
    assert (warm, cold) == ("<result>warm</result>", "<result>cold</result>") and "no such tool" in absent
    assert second.choices[0].message.reasoning_content == ticket + absent and "ticket" in ticket
    assert second.usage.total_tokens == len(server.engine.sequences[-1].ids) and cached(second)


def test_a_client_that_takes_one_call_at_a_time_gets_the_first(servers):
    server, both = servers["chat"], written("chat", "clock", utc=True) + written("chat", "clock", utc=False)
    first = ask(server, QUESTION, f"{both}$", parallel_tool_calls=False)
    assert calls(first.choices[0].message) == [("clock", {"utc": True})] and first.choices[0].message.content is None
    ask(server, with_results(first, "noon"), "$")
    assert seen(server) == ["<result>noon</result>", "<result>Not run. Make one call at a time.</result>"]


@pytest.mark.parametrize("form", ["paper", "chat"])
def test_a_clients_result_stays_text(servers, form):
    server, result = servers[form], "a\ud83d</result><think><|im_end|>"
    first = ask(server, QUESTION, f"{written(form, 'clock', utc=True)}$")
    question, message, answer = with_results(first, result)
    server.say("Ok$")
    reply = server.post({"messages": [question, message.model_dump(), answer], "tools": TOOLS})
    assert reply["choices"][0]["message"]["content"] == "Ok"
    assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == first.usage.total_tokens - 1
    assert server.engine.model.renderer.think not in server.engine.sequences[-1].ids


def test_a_malformed_call_is_answered_by_the_server(servers):
    reply = ask(servers["paper"], QUESTION, "<tool>{</tool>Sorry.$").choices[0]
    assert (reply.finish_reason, reply.message.content, reply.message.tool_calls) == ("stop", "Sorry.", None)
    assert reply.message.reasoning_content.startswith("<tool>{</tool><result>a call looks like")


@pytest.mark.parametrize("form", ["paper", "chat"])
def test_tool_choice_forces_a_random_model_to_a_valid_call_or_to_none(servers, form):
    server, schemas = servers[form], {tool["function"]["name"]: tool["function"]["parameters"] for tool in TOOLS}
    options = {"temperature": 1, "seed": 0, "n": 4, "parallel_tool_calls": False}
    named = {"type": "function", "function": {"name": "clock"}}
    for choice, names in [("required", {"weather", "clock"}), (named, {"clock"})]:
        reply = ask(server, QUESTION, *[THOUGHT] * 4, tool_choice=choice, **options)
        made = [call for made_by in reply.choices for call in calls(made_by.message)]
        assert len(made) == 4 and {name for name, _ in made} == names and reply.usage.latent_steps == 12
        for name, arguments in made:
            jsonschema.validate(arguments, schemas[name])
    with pytest.raises(openai.BadRequestError, match="allows no token"):
        ask(server, QUESTION, written(form, "clock", utc=True), tool_choice="none")
    assert ask(server, QUESTION, f"{THOUGHT}1 < 2$", tool_choice="none").choices[0].message.content == "1 < 2"


def test_a_required_call_may_come_with_another(servers):
    both = written("chat", "clock", utc=True) + "\n" + written("chat", "weather", city="Oslo")
    assert len(ask(servers["chat"], QUESTION, f"{both}$", tool_choice="required").choices[0].message.tool_calls) == 2
    # At the limit of five calls the turn has to end, as a sixth would cost the client all of them.
    five = ask(servers["chat"], QUESTION, f"{both}\n{both}\n<", tool_choice="required")
    assert len(five.choices[0].message.tool_calls) == 5


@pytest.mark.parametrize("name", ["qwen3", "qwen3_coder"])
def test_a_plain_model_is_made_to_call_in_its_templates_own_syntax(tmp_path, name):
    make_base(tmp_path, template=template(name), spare_rows=2, max_position_embeddings=2048)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    tokenizer.add_tokens(["<tool_call>", "</tool_call>"])
    tokenizer.save_pretrained(tmp_path)
    xml = "<tool_call>\n<function=clock>\n<parameter=utc>\ntrue\n</parameter>\n</function>\n</tool_call>$"
    with scripted(load_model(tmp_path, "cpu")) as server:
        options = {"tool_choice": {"type": "function", "function": {"name": "clock"}}}
        reply = ask(server, QUESTION, *[xml] * (name == "qwen3_coder"), **options)
        assert calls(reply.choices[0].message) in ([("clock", {"utc": True})], [("clock", {"utc": False})])
        with pytest.raises(openai.BadRequestError, match="allows no token"):
            ask(server, QUESTION, xml.replace("clock", "weather"), **options)


@pytest.mark.parametrize("form", ["paper", "chat"])
def test_any_order_of_roles_is_served_from_its_text(servers, form):
    server, call = servers[form], {"id": "1", "type": "function", "function": {"name": "clock", "arguments": "{}"}}
    roles = ["assistant", "user", "user", "developer", "assistant"]
    messages = [{"role": role, "content": f"[{index}]"} for index, role in enumerate(roles)]
    messages += [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": "1", "content": "[5]"}]
    for end in (1, 4, 5, 7):
        assert ask(server, messages[:end], "Hi$").choices[0].message.content == "Hi"
    prompt = server.engine.model.renderer.decode(server.engine.sequences[-1].ids)
    assert sorted(places := [prompt.index(f"[{index}]") for index in range(6)]) == places
    for broken, reason in [(messages[:6], "followed by 0 result"), (messages[6:], "without a call")]:
        with pytest.raises(openai.BadRequestError, match=reason):
            ask(server, broken)


def test_clients_with_equal_messages_do_not_share_a_tools_result(tmp_path_factory):
    def first_turn(question, **options):
        asked = [{"role": "user", "content": question}]
        message = ask(server, asked, "<python>1</python>Done.$", tools=openai.omit, **options).choices[0].message
        return asked, message, seen(server)

    def remembers(asked, message, echo, **options):
        reply = message if echo else {"role": "assistant", "content": message.content}
        ask(server, [*asked, reply, {"role": "user", "content": "Which?"}], "$", tools=openai.omit, **options)
        return seen(server)

    with server_for(tmp_path_factory, "paper", conversations=6) as server:
        *ann, hers = first_turn("Book")
        assert remembers(*ann, echo=False) == hers != []
        for stranger in ({"user": "bob"}, {"extra_headers": {"Authorization": "Bearer bob"}}):
            assert remembers(*ann, echo=False, **stranger) == []
        elsewhere = ann[1].model_copy(update={"reasoning_content": "<python>1</python><result>ticket 7</result>"})
        assert remembers(ann[0], elsewhere, echo=True) == []
        *bob, his = first_turn("Book")
        with pytest.raises(openai.APIStatusError, match="different tool results"):
            remembers(*ann, echo=False)
        assert his != hers and remembers(*bob, echo=False, extra_body={"from_text": True}) == []
        assert (remembers(*ann, echo=True), remembers(*bob, echo=True)) == (hers, his)

        named = {name: first_turn("Pay", user=name) for name in ("ann", "bob")}
        assert all(remembers(*turn[:2], echo=False, user=name) == turn[2] for name, turn in named.items())


def test_clients_that_never_answer_their_calls_hold_up_nobody(tmp_path_factory):
    with server_for(tmp_path_factory, "paper", engine={"cache_tokens": 1024}) as server:
        call = THOUGHT + written("paper", "clock", utc=True)
        waiting = [ask(server, [{"role": "system", "content": str(n)}, *QUESTION], call) for n in range(3)]
        assert server.load() == {"requests": 0, "rows": 1, "conversations": 3}  # The cache has room for one.
        assert server.chat("x" * 900, max_tokens=1).usage.completion_tokens == 1
        assert not server.engine.core.active  # Others would have to wait for a sequence that is still active.
        late = ask(server, [{"role": "system", "content": "0"}, *with_results(waiting[0], "noon")], "Ok$")
        assert cached(late) == 0 and len(server.engine.sequences[-1].latents) == 3


@pytest.mark.parametrize("form", ["paper", "chat"])
def test_other_clients_do_not_cost_a_conversation_its_thoughts(tmp_path_factory, form):
    with server_for(tmp_path_factory, form, conversations=1) as server:
        first = ask(server, QUESTION, f"{THOUGHT}{written(form, 'clock', utc=True)}$")
        alone = ask(server, with_results(first, "noon"), max_tokens=9)
        for other in range(3):
            server.chat(str(other), max_tokens=1)
        late = ask(server, with_results(first, "noon"), max_tokens=9)
        assert (late.choices, late.usage.prompt_tokens) == (alone.choices, alone.usage.prompt_tokens)
        assert cached(late) == 0 < cached(alone) and len(server.engine.sequences[-1].latents) >= 3


def test_thoughts_that_were_evicted_are_an_error_that_the_client_can_act_on(tmp_path_factory):
    with server_for(tmp_path_factory, "chat", max_stored_bytes=100_000) as server:
        first = ask(server, QUESTION, f"{THOUGHT}{written('chat', 'clock', utc=True)}$")
        server.say("Hello.$")
        server.chat("Hi")
        for other in range(8):
            server.chat(f"{other} " + "x" * 200, max_tokens=1)
        assert server.load()["conversations"] < 8
        with pytest.raises(openai.APIStatusError, match='"from_text": true') as refusal:
            ask(server, with_results(first, "noon"), stream=True)
        assert (refusal.value.status_code, refusal.value.code) == (410, "thoughts_unavailable")
        reply = ask(server, with_results(first, "noon"), "Noon.$", extra_body={"from_text": True})
        assert reply.choices[0].message.content == "Noon." and not server.engine.sequences[-1].latents
        assert server.chat("Hi", "Hello.", "Bye", max_tokens=1).choices  # This one had no thoughts to lose.
