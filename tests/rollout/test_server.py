"""The official client talks to a real server process on loopback."""

import json
import threading
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest

from hybridlink.model.checkpoint import load_model
from hybridlink.model.reading import ThoughtReader
from rollout import Agent, Rules
from rollout.episode import make_request
from rollout.loading import make_engine
from rollout.options import Generation
from rollout.server.reply import Reply
from tests.support.server import scripted, serving, streamed
from tests.support.tiny import EIGHT, Adder, make_base
from tests.support.vllm import CPU_BUILD, needs_vllm
from tools.base import ToolResult

DEEP = json.loads('{"items": ' * 70 + "{}" + "}" * 70)


@pytest.fixture(scope="module")
def agent(trained, tmp_path_factory):
    options = ["--budget", 100, "--python.sandbox", "monty", "--conversations", 4, "--max-body", 5000]
    with serving(trained, tmp_path_factory.mktemp("agent"), *options) as server:
        yield server


@pytest.fixture(scope="module")
def rambler(tmp_path_factory):
    """Serve a random model that goes on until it is stopped."""
    folder = tmp_path_factory.mktemp("rambler")
    model = make_base(folder / "base", max_position_embeddings=10**6)
    options = ["--budget", 10**6, "--loop-window", 0, "--max-requests", 2, "--conversations", 0]
    with serving(model, folder, *options) as server:
        yield server


def check_an_answer(server):
    reply = server.chat("What is 3 plus 4?")
    (choice,) = reply.choices
    assert (choice.message.content, choice.finish_reason) == ("<answer>\\boxed{7}</answer>", "stop")
    thinking = "Plan: add 3 plus 4<python>print(3+4)</python><result>7</result>then check it again"
    assert choice.message.reasoning_content == thinking
    chunks = [*server.chat("What is 3 plus 4?", stream=True, stream_options={"include_usage": True})]
    assert streamed(chunks) == [choice.message.content, thinking] and len(chunks) > 10
    assert (chunks[-2].choices[0].finish_reason, chunks[-1].usage) == ("stop", reply.usage)
    return reply


def check_options_of_every_back_end(server):
    reply = server.chat("What is 3 plus 4?", n=2, stop="}", logprobs=True, extra_body={"answer_tags": False})
    assert [(choice.message.content, choice.end_reason) for choice in reply.choices] == [("\\boxed{7", "stop")] * 2
    assert "".join(entry.token for entry in reply.choices[0].logprobs.content).endswith("7")
    in_text = server.chat("What is 3 plus 4?", reasoning_effort="text", max_tokens=9)
    assert reply.usage.latent_steps > in_text.usage.latent_steps == 0
    assert server.client.responses.create(model="any", input="What is 3 plus 4?").output_text.endswith("{7}</answer>")


def test_a_trained_model_takes_the_options_of_every_back_end(agent):
    check_options_of_every_back_end(agent)


def test_the_official_client_gets_answer_thoughts_and_counts(agent, trained):
    usage, episode = (
        check_an_answer(agent).usage,
        Agent.from_pretrained(trained, tools=[Adder()]).run(EIGHT[1]["question"]),
    )
    counts = (episode.forward_passes, episode.latent_steps, 1, len(episode.segments[0].ids))
    assert (usage.completion_tokens, usage.latent_steps, usage.tool_calls, usage.prompt_tokens) == counts
    assert [model.id for model in agent.client.models.list()] == [str(trained)]
    cut = agent.chat("What is 3 plus 4?", max_tokens=3)
    assert (cut.choices[0].finish_reason, cut.usage.completion_tokens) == ("length", 3)


def test_a_later_turn_goes_on_from_working_memory(agent, trained):
    conversation = Agent.from_pretrained(trained).chat(rules=Rules(budget=100))
    first = conversation.send("What is 5 plus 1?")
    second = conversation.send("What is 7 plus 8?").last_turn()
    turns = ["What is 5 plus 1?", agent.chat("What is 5 plus 1?").choices[0].message.content, "What is 7 plus 8?"]
    warm, again = (agent.chat(*turns) for _ in range(2))
    assert warm.usage.prompt_tokens == first.length + len(second.segments[0].ids)
    assert (warm.usage.prompt_tokens_details.cached_tokens, warm.usage.completion_tokens) == (
        first.length - 1,
        second.forward_passes,
    )
    assert again.choices == warm.choices and again.usage.prompt_tokens_details.cached_tokens == 0
    edited = agent.chat(turns[0], "It is six.", turns[2], max_tokens=2).usage
    assert edited.prompt_tokens_details.cached_tokens == 0 and edited.prompt_tokens < warm.usage.prompt_tokens


def test_64_clients_lose_no_answer_and_leave_nothing_behind(agent):
    def visit(number):
        row = EIGHT[number // 4 % 8]
        if number % 4 == 0:
            return agent.chat(row["question"]).choices[0].message.content
        with agent.chat(row["question"], stream=True) as stream:
            return next(stream) and None if number % 4 == 3 else streamed(stream)[0]

    expected = [None if n % 4 == 3 else f"<answer>\\boxed{{{EIGHT[n // 4 % 8]['answer']}}}</answer>" for n in range(64)]
    process, sizes = psutil.Process(agent.process.pid), []
    for _ in range(4):
        with ThreadPoolExecutor(64) as pool:
            assert [*pool.map(visit, range(64))] == expected
        agent.wait_for(requests=0)
        assert agent.load()["rows"] == 4
        sizes.append(process.memory_info().rss)
    assert sizes[-1] - sizes[1] < 16 << 20


@pytest.mark.parametrize("stream", [False, True])
def test_the_queue_is_bounded_and_a_client_that_leaves_frees_its_row(rambler, stream):
    body = {"messages": [{"role": "user", "content": "Plan"}], "stream": stream}
    with rambler.send(body), rambler.send(body):
        rambler.wait_for(requests=2, rows=2)
        with pytest.raises(openai.RateLimitError):
            rambler.chat("Add")
    rambler.wait_for(requests=0, rows=0)
    seeded = [rambler.chat("Add", max_tokens=9, temperature=1, seed=seed).choices for seed in (1, 1, 2)]
    assert seeded[0] == seeded[1] != seeded[2]


@pytest.mark.parametrize(
    ("turns", "options", "status", "message"),
    [
        (["x" * 6000], {}, 413, "--max-body"),
        (["x" * 600], {"stream": True}, 400, "maximum context length is 512 tokens"),
        (["Q"], {"n": 0}, 400, "n: Input should be greater"),
        (["Q"], {"logit_bias": {"1": 5}}, 400, "`logit_bias` is not supported"),
        (["Q"], {"tools": [{"type": "function"}]}, 400, "'tools.0.function' is missing"),
        (["Q"], {"tools": [{"function": {"name": "f", "parameters": {"required": [{}]}}}]}, 400, "should list names"),
        (["Q"], {"tools": [{"function": {"name": "f", "parameters": DEEP}}]}, 400, "levels deep"),
        (["Q"], {"tool_choice": "required"}, 400, "there are no `tools`"),
        (["Q"], {"top_logprobs": 2}, 400, "needs `logprobs`"),
        (["Q"], {"stop": ["x"] * 17}, 400, "stop"),
        (["Q"], {"response_format": {"type": "json_schema"}}, 400, "'json_schema' is missing"),
        (["Q"], {"reasoning_effort": "some"}, 400, "reasoning_effort"),
        (["Q"], {"reasoning_effort": 3}, 400, "densit"),
        (["Q"], {"extra_body": {"confidence": 0.5}}, 400, "does not merge thoughts"),
        (["Q"], {"extra_body": {"chat_template_kwargs": {"tokenize": True}}}, 400, "'tokenize' cannot be set"),
        (["Q"], {"extra_body": {"min_p": 0.1}}, 400, "`min_p` is not supported"),
        (["Q"], {"extra_body": {"repetition_penalty": 0}}, 400, "repetition_penalty"),
        (["Q"], {"temperature": -1}, 400, "temperature"),
        ([[{"type": "image_url"}]], {}, 400, "only text"),
        (["Q"], {"extra_headers": {"Host": "example.test"}}, 403, "localhost"),
        (["Q"], {"extra_headers": {"Content-Type": "text/plain"}}, 415, "application/json"),
    ],
)
def test_a_bad_request_gets_its_reason(agent, turns, options, status, message):
    with pytest.raises(openai.APIStatusError, match=message) as refusal:
        agent.chat(*turns, **options)
    assert refusal.value.status_code == status
    agent.wait_for(requests=0)


def test_top_k_and_the_repetition_penalty_are_heeded(rambler):
    def reply(**extra):
        return rambler.chat("Add", max_tokens=30, seed=1, extra_body=extra).choices[0].message

    assert reply(temperature=2, top_k=1) == reply() != reply(temperature=2, top_k=-1)
    assert reply(repetition_penalty=50) != reply()


def test_a_lone_surrogate_is_served_in_any_message(agent):
    messages = [{"role": role, "content": "a\ud83d"} for role in ("system", "user", "assistant", "user")]
    assert agent.post({"messages": messages, "max_tokens": 2})["choices"]


def test_extreme_sampling_values_fail_no_request(agent):
    extremes = [{"temperature": 1e-38}, {"temperature": 1e-320}, {"temperature": 1, "top_p": 1e-60}, {}]
    extremes += [{"temperature": 1, "top_k": 10**30}, {"temperature": 1, "repetition_penalty": 1e-300}]
    with ThreadPoolExecutor(24) as pool:
        replies = [*pool.map(lambda extra: agent.chat("What is 3 plus 4?", extra_body=extra), extremes * 4)]
    greedy = [reply.choices[0].message.content for index, reply in enumerate(replies) if index % 6 < 4]
    assert set(greedy) == {"<answer>\\boxed{7}</answer>"}


def test_a_short_request_is_answered_while_a_long_one_is_still_being_tokenised(trained, monkeypatch):
    model, reached, released = load_model(trained), threading.Event(), threading.Event()
    encode = model.renderer.encode

    def slow_if_long(text):
        if len(text) > 4000:
            reached.set()
            released.wait(120)
        return encode(text)

    monkeypatch.setattr(model.renderer, "encode", slow_if_long)
    with scripted(model, budget=3) as server, ThreadPoolExecutor(1) as pool:
        long = pool.submit(server.chat, "x " * 20_000)
        assert reached.wait(120) and server.chat("Q").usage.completion_tokens == 3 and not long.done()
        released.set()
        assert long.exception().code == "context_length_exceeded"


@pytest.mark.parametrize("body", [b"{", b"[]", b"[" * 4000, b"\xff"])
def test_a_body_that_is_no_chat_is_refused(agent, body):
    request = urllib.request.Request(f"{agent.url}/v1/chat/completions", body, {"Content-Type": "application/json"})
    with pytest.raises(urllib.error.HTTPError, match="400"):
        urllib.request.urlopen(request)


def test_a_key_is_needed_beyond_loopback_and_checked_where_it_is_set(cli, base, tmp_path, monkeypatch):
    monkeypatch.delenv("HYBRIDLINK_API_KEY", raising=False)
    assert "set HYBRIDLINK_API_KEY" in cli("serve", "--model", tmp_path / "absent", "--host", "0.0.0.0", ok=False)
    with serving(base, tmp_path, key="sesame") as server:
        assert server.chat("Q", max_tokens=2).usage.completion_tokens == 2
        assert f"--port {server.port}" in cli("serve", "--model", base, "--port", server.port, ok=False)
        server.client.api_key = "other"
        with pytest.raises(openai.AuthenticationError):
            server.chat("Q")
        with pytest.raises(openai.AuthenticationError):
            server.client.responses.create(model="any", input="Q")
        with pytest.raises(urllib.error.HTTPError, match="401"):
            urllib.request.urlopen(f"{server.url}/metrics")


def test_a_reply_holds_back_half_a_tag_and_half_a_character(trained):
    model = load_model(trained)
    options = Generation()
    sequence = make_engine(model).add(make_request(model, "Q", options.rules, options.sampling, 0), ["python"])
    reply, pieces = Reply(sequence, ThoughtReader(model), ["python"]), []
    for token in model.renderer.encode("1<2 é€ <pyx<<python>3</python>") + model.renderer.encode("so <py"):
        sequence.append_token(token, 0)
        if sequence.call:
            sequence.observe(ToolResult("3"))
        pieces.append(reply.advance())
    sequence.append_token(model.renderer.end_of_turn, 0)
    content, reasoning = ("".join(piece.get(key, "") for piece in pieces) for key in ("content", "reasoning_content"))
    assert (content, reasoning) == ("1<2 é€ <pyx<so ", "<python>3</python><result>3</result>")
    assert reply.advance() == {"content": "<py"}


@pytest.mark.slow
@needs_vllm
@pytest.mark.parametrize("backend", ["vllm", "vllm_native"])
def test_the_server_runs_on_vllm(trained, tmp_path, backend):
    with serving(trained, tmp_path, "--backend", backend, "--budget", 100, env=CPU_BUILD) as server:
        check_an_answer(server)
        schema = {"type": "json_schema", "json_schema": {"name": "digit", "schema": {"enum": [3, 4]}}}
        reply = server.chat("Q", response_format=schema, reasoning_effort="none", presence_penalty=1)
        assert reply.choices[0].message.content in ("3", "4")
        check_options_of_every_back_end(server)
