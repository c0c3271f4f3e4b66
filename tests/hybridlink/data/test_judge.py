import pytest

from hybridlink.data.llm_judge import Judge, JudgeFailed, JudgeSettings
from tests.support.mock_judge import mock_judge


def test_a_busy_judge_is_asked_again_with_its_own_key(monkeypatch):
    monkeypatch.setenv("JUDGE_API_KEY", "sesame")
    replies = iter([429, 503, "<think>Hm.</think> yes"])
    with mock_judge(lambda _: next(replies)) as server:
        assert Judge(JudgeSettings(url=server.url, model="m"))("Well?") == "yes"
    sent = [(request["path"], request["key"], request["model"]) for request in server.requests]
    assert sent == [("/v1/chat/completions", "Bearer sesame", "m")] * 3


def test_another_services_key_is_not_sent(monkeypatch):
    monkeypatch.delenv("JUDGE_API_KEY", raising=False)
    monkeypatch.setenv("OPENAI_API_KEY", "sesame")
    with mock_judge(str.upper) as server:
        assert Judge(JudgeSettings(url=server.url, model="m"))("no") == "NO"
    assert "sesame" not in server.requests[0]["key"]


@pytest.mark.parametrize(("reply", "requests"), [(500, 2), (400, 1), (401, 1), (b"{}", 1), (b"<html>", 1)])
def test_a_failure_is_bounded_and_hides_the_key(monkeypatch, reply, requests):
    monkeypatch.setenv("JUDGE_API_KEY", "sesame")
    with mock_judge(lambda _: reply) as server, pytest.raises(JudgeFailed, match=server.url) as failure:
        Judge(JudgeSettings(url=server.url, model="m", retries=1))("Well?")
    assert len(server.requests) == requests and "sesame" not in str(failure.value)


@pytest.mark.parametrize(("model", "temperatures"), [("m", [0, 0]), ("reasoner", [0, None, None])])
def test_temperature_is_sent_until_the_model_refuses_it(model, temperatures):
    with mock_judge(str.upper) as server:
        judge = Judge(JudgeSettings(url=server.url, model=model))
        assert [judge("yes"), judge("no")] == ["YES", "NO"]
    assert [request.get("temperature") for request in server.requests] == temperatures
