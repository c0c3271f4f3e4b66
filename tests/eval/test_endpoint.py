"""`eval --model URL` is tested against our own server, and its faults against a mock. Both are on loopback."""

import json
import threading

import pytest

import hybridlink
from hybridlink.errors import InputError, RunStopped
from hybridlink.model.checkpoint import load_model
from tests.support import environments, mock_judge
from tests.support.server import scripted
from tests.support.tiny import EIGHT, read_lines, write_rows
from tools.sandbox.python import PythonTool
from tools.settings import PythonSettings

KEY = "key-of-this-endpoint"
ROWS = [{"question": str(number), "answer": str(number)} for number in range(6)]


def completion(content=None, *calls, finish_reason="stop", **more):
    entries = [{"id": "id", "type": "function", "function": {"name": name, "arguments": text}} for name, text in calls]
    message = {"role": "assistant", "content": content, "tool_calls": entries or None}
    return json.dumps({"choices": [{"message": message, "finish_reason": finish_reason}], **more}).encode()


def evaluate(server, data=ROWS, name="m", **options):
    return hybridlink.evaluate(f"{server.url}#{name}", "math", data=data, instruction="", **options)


def test_a_served_model_is_a_row_beside_its_checkpoint(cli, trained, eight, tmp_path):
    tools, span = [PythonTool(PythonSettings(sandbox="monty"))], {"min_steps": 2, "max_steps": 20}
    with scripted(load_model(trained), tools, span=span) as server:
        command = ["eval", "--model", f"{trained},{server.url}/v1", "--task", "math", "--data", eight]
        command += ["--max-samples", 4, "--instruction", "", "--budget", 80, "--python.sandbox", "monty"]
        printed = cli(*command, "--method", "hybrid", "--price", 1, "--out", tmp_path)
    local, served = json.loads((tmp_path / "summary.json").read_text())["results"]
    assert (served["method"], served["served_model"], served["accuracy"]) == ("endpoint", "tiny", 1)
    for count in ("text_tokens", "latent_steps", "forward_passes", "kv_positions"):
        assert served[count] == local[count] > 0
    assert served["prompt_tokens"] > 0 and served["cost"] is None and "+0.0 (" in printed
    cli("report", tmp_path)
    assert "tiny (endpoint)" in (page := (tmp_path / "report.html").read_text()) and "127.0.0.1" not in page


def test_an_endpoint_calls_an_environments_tools_and_talks_to_its_user(trained):
    call = '<tool>{"name": "add", "arguments": {"amount": 2}}</tool>$'

    class Desk(environments.Counter):
        async def respond(self, reply):
            return "Again." if reply == "Added." else None

    def counted(environments, completions, **kwargs):
        assert [message["role"][0] for message in completions[0]] == [*"atauata"]
        return [environments[0].count]

    with scripted(load_model(trained), budget=200) as server:
        server.say(call, "Added.$", call, "Done.$")
        rows = [{"prompt": [{"role": "user", "content": "Add."}], "start": 10}]
        result = hybridlink.evaluate(f"{server.url}/v1", data=rows, environment=Desk, reward_functions=counted)
    assert (result.accuracy, result.summary["tool_calls"]) == (14, 2)
    assert [message["content"] for message in result.episodes[0]["messages"][2::4]] == [
        '{"count": 12}',
        '{"count": 14}',
    ]


def test_an_outage_stops_the_run_and_the_same_command_asks_only_for_the_rest(tmp_path):
    down, together = {"3"}, threading.Barrier(2, timeout=60)

    def answer(question):
        if question in "01":
            together.wait()
        return 503 if question in down else question

    with mock_judge.mock_judge(answer) as server:
        options = {"out": tmp_path, "endpoint": {"concurrency": 2, "retries": 1}}
        with pytest.raises(RunStopped, match=r"503.*Nothing was counted as wrong"):
            evaluate(server, **options)
        stored = {record["question"] for record in read_lines(tmp_path / "episodes.jsonl")}
        assert {*"012"} <= stored and "3" not in stored and not (tmp_path / "summary.json").exists()
        down.clear(), server.requests.clear()
        result = evaluate(server, **options)
        assert {request["messages"][0]["content"] for request in server.requests} == {*"012345"} - stored
        with pytest.raises(InputError, match=r"another body\.temperature"):
            evaluate(server, out=tmp_path, endpoint={"body": {"temperature": 1}})
    assert (result.accuracy, result.forward_passes, result.kv_positions) == (1, None, None)
    assert "passes" not in str(result) and result.summary["text_tokens"] is None


@pytest.mark.parametrize("body", [b"<html>", b"{}", b'{"choices": []}', completion("0", finish_reason="error")])
def test_a_broken_reply_is_no_wrong_answer(body):
    with mock_judge.mock_judge(lambda _: body) as server, pytest.raises(RunStopped, match="the endpoint"):
        evaluate(server, ROWS[:1])


def test_a_key_goes_only_where_it_is_named_and_is_never_stored(cli, tmp_path, monkeypatch):
    for name in ("OPENAI_API_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID"):
        monkeypatch.setenv(name, "private")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Key: private\nauthorization: Bearer private")
    monkeypatch.setenv("MINE", KEY)
    headers, post = [], mock_judge.Handler.do_POST
    monkeypatch.setattr(mock_judge.Handler, "do_POST", lambda self: (headers.append(str(self.headers)), post(self)))
    with mock_judge.mock_judge(lambda question: 401 if question == "1" else question) as server:
        evaluate(server, ROWS[:1])
        with pytest.raises(RunStopped, match=r"refused Bearer \*\*\*"):
            evaluate(server, ROWS[:2], out=tmp_path, endpoint={"key_env": "MINE"})
        assert [KEY in sent for sent in headers] == [False, True, True] and "private" not in "".join(headers)
        assert not any(KEY in path.read_text() for path in tmp_path.rglob("*.json*"))
        command = ["eval", "--task", "math", "--data", write_rows(tmp_path / "rows.jsonl", ROWS), "--model"]
        with mock_judge.mock_judge(str) as other:
            assert "several hosts" in cli(*command, f"{server.url},{other.url}", "--endpoint.key-env", "MINE", ok=False)
        for fault in ([f"{server.url}?key={KEY}"], [server.url, "--endpoint.key-env", KEY]):
            assert KEY not in cli(*command, *fault, ok=False)
        assert len(headers) == 3


def test_requests_follow_the_options_and_faulty_calls_are_answered_until_the_cap():
    replies = {"7": completion(None, ("python", "{"), ("absent", "{}"), usage={"completion_tokens": 5})}
    loop = completion(None, ("python", '{"code": "print(1)"}'), usage={"completion_tokens": 5})
    earlier = {"role": "assistant", "tool_calls": [{"function": {"name": "python", "arguments": {"code": "6"}}}]}
    turns = [{"role": "user", "content": "6"}, earlier, {"role": "tool", "content": "6"}]
    rows = [{"prompt": [*turns, {"role": "user", "content": "7"}], "answer": "7"}]
    options = {"tools": ["python"], "python": {"sandbox": "monty"}, "max_tool_calls": 3, "budget": 50}
    options |= {"chat_template_kwargs": {"enable_thinking": False}, "endpoint": {"body": {"temperature": None}}}
    with mock_judge.mock_judge(lambda last: replies.get(last, loop)) as server:
        (record,) = evaluate(server, rows, "reasoner", **options).episodes
    assert (record["end_reason"], record["text_tokens"], record["score"]) == ("tool_cap", 15, 0)
    assert [call["status"] for call in record["calls"]] == ["error", "error", "ok"]
    assert [request["max_completion_tokens"] for request in server.requests] == [50, 45, 40]
    last = server.requests[-1]
    assert last["chat_template_kwargs"] == {"enable_thinking": False} and "top_k" not in last
    assert [tool["function"]["name"] for tool in last["tools"]] == ["python"]
    (call,), result = last["messages"][1]["tool_calls"], last["messages"][2]
    assert (call["id"], call["function"]["arguments"]) == (result["tool_call_id"], '{"code": "6"}')


def test_a_prompt_that_overflows_the_endpoints_context_is_cut_off_and_no_outage(trained):
    with scripted(load_model(trained), max_context=100) as server:
        rows = [EIGHT[0] | {"question": "1 plus 2 " * 100}]
        result = hybridlink.evaluate(f"{server.url}/v1", "math", data=rows)
    assert (result.summary["truncated"], result.episodes[0]["end_reason"]) == (1, "context")


def test_a_budget_that_does_not_fit_the_context_is_left_out(monkeypatch):
    def as_vllm(handler):
        if b"max_completion_tokens" in handler.rfile.read(int(handler.headers["Content-Length"])):
            return handler.reply({"error": {"message": "This model's maximum context length is 2048 tokens."}}, 400)
        return handler.reply(completion("0"), headers={"Content-Type": "application/json"})

    monkeypatch.setattr(mock_judge.Handler, "do_POST", as_vllm)
    with mock_judge.mock_judge(str) as server:
        assert evaluate(server, ROWS[:1]).accuracy == 1


def test_a_length_penalty_is_refused_since_it_would_see_no_tokens():
    def short(completion_ids, **kwargs):
        return [-len(ids) for ids in completion_ids]

    with mock_judge.mock_judge(str) as server, pytest.raises(InputError, match="short asks for 'completion_ids'"):
        evaluate(server, reward_functions=short)
