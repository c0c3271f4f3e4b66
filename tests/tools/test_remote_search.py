"""The Tavily and Search-R1 clients talk to mock services."""

import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from hybridlink.data.toolbox import search_tool
from tests.support.mock_search import KEY, replies, serve
from tools.base import ToolResult
from tools.sandbox.python import PythonTool
from tools.search import remote as remote_search
from tools.settings import PythonSettings, SearchSettings

FOUND = ToolResult("Page 1: [Oslo] Oslo is the capital of Norway.\nPage 2: [Bergen] Bergen is wet.")


class Clock:
    """Time passes only by sleeping."""

    now = 0.0

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(remote_search, "time", clock := Clock())
    return clock


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("TAVILY_API_KEY", f"{KEY}\n")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with serve() as server:
        yield server


def client(server, backend="search_r1", **settings):
    url = server.url + ("/search" if backend == "tavily" else "/retrieve")
    return search_tool(SearchSettings(backend=backend, url=url, top_k=2, **settings))


def test_each_service_gets_its_own_request_and_only_tavily_the_key(server):
    query = 'a "quoted" {query} & ?x=1 \\ ø'
    assert client(server, "tavily")(query) == client(server)(query) == FOUND
    assert server.requests == [
        {"query": query, "max_results": 2},
        {"queries": [query], "topk": 2, "return_scores": True},
    ]
    assert server.logins == [f"Bearer {KEY}", None]


def test_a_query_that_tavily_refuses_is_the_models_doing_and_a_long_one_is_cut(server, clock):
    search = client(server, "tavily")
    assert search("x").status == "error" and len(server.requests) == 1
    assert search("long " * 200) == FOUND


def test_equal_queries_share_one_request(server):
    search = client(server)
    with ThreadPoolExecutor(8) as threads:
        assert set(threads.map(search, ["oslo", " oslo\n"] * 8)) == {FOUND}
    assert search("bergen") == FOUND and len(server.requests) == 2


def test_retries_back_off_and_heed_the_service(server, clock):
    server.script = [replies(503), replies(500), replies(429, headers=[("Retry-After", "7")])]
    assert client(server)("oslo") == FOUND
    assert clock.now == 0.5 + 1 + 7


def test_retries_are_bounded_and_a_failure_is_not_cached(server, clock):
    server.script = [replies(502, "down")] * 3
    search = client(server, retries=2)
    assert search("oslo") == ToolResult(f'{server.url}/retrieve replied 502: "down"', "failed")
    assert len(server.requests) == 3 and search("oslo") == FOUND


def test_processes_with_one_key_share_its_rate_limit(server, tmp_path, monkeypatch):
    script = f"""if True:
        from tools.search.remote import SearchSettings, Tavily
        search = Tavily(SearchSettings(backend="tavily", url="{server.url}/search", requests_per_minute=400))
        input("ready\\n")
        [search(query, 1) for query in ("oslo", "bergen", "fjord", "oslo")]
    """
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    arrivals = []
    server.script = [lambda handler: (arrivals.append(time.time()), handler.reply(200, {"results": []}))] * 9
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    workers = [subprocess.Popen([sys.executable, "-c", script], **pipes) for _ in range(3)]
    assert [worker.stdout.readline() for worker in workers] == ["ready\n"] * 3
    start = time.time()
    for worker in workers:
        print(file=worker.stdin, flush=True)
    assert [worker.wait() for worker in workers] == [0] * 3 and len(server.requests) == 9
    # A busy machine can only make a request later.
    assert all(arrival - start >= 0.149 * turn for turn, arrival in enumerate(sorted(arrivals)))
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and KEY.encode() in path.read_bytes()]


def test_another_key_has_a_rate_limit_of_its_own(server, monkeypatch):
    limiters = []
    for key in (KEY, "tvly-another", KEY):
        monkeypatch.setenv("TAVILY_API_KEY", key)
        limiters.append(client(server, "tavily")._retriever._limiter)
    assert limiters[0] is limiters[2] is not limiters[1]


def trickle(handler):
    handler.reply(200, "")
    while not handler.server.closing.wait(0.02):
        handler.wfile.write(b" ")


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (lambda handler: handler.server.closing.wait(), "no reply (ReadTimeout)"),
        (trickle, "no reply (ReadTimeout)"),
        (lambda handler: None, "no reply"),
    ],
)
def test_a_silent_or_slow_service_fails_the_call(server, answer, message):
    server.script = [answer]
    result = client(server, retries=0, timeout=0.2)("oslo")
    assert result.status == "failed" and message in result.text


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (replies(200, {"results": []}), "did not reply as search_r1"),
        (replies(200, {"result": [[{"document": {"contents": 5}}]]}), "did not reply as search_r1"),
        (replies(200, "x" * (9 << 20)), "more than 8 MB"),
        (replies(404), "replied 404"),
        (replies(307, headers=[("Location", "/retrieve")]), "replied 307"),
    ],
)
def test_a_wrong_reply_fails_the_call_at_once(server, answer, message):
    server.script = [answer]
    result = client(server)("oslo")
    assert result.status == "failed" and message in result.text and len(server.requests) == 1


def test_a_key_that_the_service_quotes_reaches_no_result_or_log(server, monkeypatch, caplog):
    monkeypatch.setenv("TAVILY_API_KEY", wrong := "tvly-a-key-that-was-revoked")
    with caplog.at_level(1):
        result = client(server, "tavily")("oslo")
    assert result.status == "failed" and "401" in result.text and "Bearer [TAVILY_API_KEY]" in result.text
    assert "401" in caplog.text and wrong not in caplog.text + result.text


def test_the_key_is_not_in_the_sandbox(server):
    result = PythonTool(PythonSettings())("import os; print(os.getenv('TAVILY_API_KEY'))")
    assert KEY not in result.text and (result.text == "None" or result.status == "error")  # Monty has no environment


@pytest.mark.parametrize("key", ["", "tvly-one\ntvly-two", "tvly-é"])
def test_a_missing_or_mangled_key_is_refused_at_the_start(server, cli, monkeypatch, key):
    monkeypatch.setenv("TAVILY_API_KEY", key)
    message = cli("tool", "search", "oslo", "--backend", "tavily", "--url", server.url, ok=False)
    assert "TAVILY_API_KEY" in message and "tvly" not in message and not server.requests


def test_an_address_with_a_secret_is_refused_without_quoting_it(server, cli):
    for url in (server.url.replace("//", "//me:hunter2@"), f"{server.url}/retrieve?key=hunter2"):
        message = cli("tool", "search", "oslo", "--backend", "search_r1", "--url", url, ok=False)
        assert "no login" in message and "hunter2" not in message
