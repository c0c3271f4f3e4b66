"""These retrievers call HTTP services: Tavily, and the retrieval server of Search-R1."""

import functools
import hashlib
import json
import math
import os
import re
import threading
import time
from collections import OrderedDict
from concurrent.futures import Future
from typing import Any

import httpx2
import tenacity
from pyrate_limiter import Limiter
from pyrate_limiter.limiter_factory import create_sqlite_limiter

from tools.base import CallFailed, ToolUnavailable
from tools.locks import lock_folder
from tools.output import hide_secrets
from tools.search.tool import Passage, split_contents
from tools.settings import SearchSettings

_CACHED_QUERIES = 10_000
_MAX_REPLY_CHARS = 8 << 20
_LONGEST_PAUSE = 60.0  # At most this many seconds pass between attempts.
_BACKOFF = tenacity.wait_exponential(multiplier=0.5, max=_LONGEST_PAUSE)


class _Transient(CallFailed):
    def __init__(self, message: str, retry_after: str = "") -> None:
        super().__init__(message)
        self.retry_after = retry_after


def _pause(attempt: Any) -> float:
    asked = attempt.outcome.exception().retry_after
    return min(float(asked), _LONGEST_PAUSE) if asked.isdecimal() else _BACKOFF(attempt)


@functools.cache
def _limiter(account: str, per_minute: int) -> Limiter:
    """The limiter spaces requests evenly, across all of this user's processes on the node."""
    database = lock_folder() / f"rate-{hashlib.sha256(account.encode()).hexdigest()[:16]}.sqlite"
    return create_sqlite_limiter(1, math.ceil(60_000 / per_minute), str(database), buffer_ms=1, use_file_lock=True)


class _Service:
    """This class paces, retries and caches all threads' requests. A subclass gives the shapes of request and reply."""

    refuses_queries = False  # If true, status 400 means that the query is at fault.

    def __init__(self, settings: SearchSettings, url: str, headers: dict[str, str], per_minute: int | None) -> None:
        self._settings, self._url = settings, url
        self._client = httpx2.Client(headers=headers, timeout=settings.timeout)
        self._limiter = _limiter(headers.get("Authorization", url), per_minute) if per_minute else None
        self._retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(_Transient),
            stop=tenacity.stop_after_attempt(settings.retries + 1),
            wait=_pause,
            sleep=time.sleep,
            reraise=True,
        )
        self._lock, self._turn = threading.Lock(), threading.Lock()
        self._answers: OrderedDict[tuple[str, int], Future[list[Passage]]] = OrderedDict()

    def request(self, query: str, count: int) -> dict[str, Any]:
        raise NotImplementedError

    def passages(self, reply: Any) -> list[Passage]:
        raise NotImplementedError

    def __call__(self, query: str, count: int) -> list[Passage]:
        """The rows of a group often ask the same thing at once; they share one request. A failure is not kept."""
        key = query, count
        mine: Future[list[Passage]] = Future()
        with self._lock:
            answer = self._answers.setdefault(key, mine)
            self._answers.move_to_end(key)
            if len(self._answers) > _CACHED_QUERIES:
                self._answers.popitem(last=False)
        if answer is mine:
            try:
                mine.set_result(self._retrying(self._fetch, query, count))
            except BaseException as error:
                with self._lock:
                    self._answers.pop(key, None)
                mine.set_exception(error)
        return answer.result()

    def _fetch(self, query: str, count: int) -> list[Passage]:
        if self._limiter:
            with self._turn:  # Only one thread of a process polls the limiter's database.
                self._limiter.try_acquire()
        try:
            response, body = self._post(self.request(query, count))
        except httpx2.HTTPError as error:
            raise _Transient(f"{self._url} gave no reply ({type(error).__name__})") from None
        if response.is_success:
            try:
                return self.passages(json.loads(body))[:count]
            except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
                raise CallFailed(f"{self._url} did not reply as {self._settings.backend} does") from None
        problem = f"replied {response.status_code}: {' '.join(body.split())[:200]}"
        if response.status_code == 400 and self.refuses_queries:
            raise CallFailed(f"The search service {problem}", "error")
        if response.status_code in (408, 429) or response.is_server_error:
            raise _Transient(f"{self._url} {problem}", response.headers.get("Retry-After", ""))
        raise CallFailed(f"{self._url} {problem}")

    def _post(self, request: dict[str, Any]) -> tuple[httpx2.Response, str]:
        """The client's own limit is on each read, so it would let a reply trickle in for ever."""
        deadline, body = time.monotonic() + self._settings.timeout, ""
        with self._client.stream("POST", self._url, json=request) as response:
            for piece in response.iter_text():
                body += piece
                if time.monotonic() > deadline:
                    raise httpx2.ReadTimeout("too slow")
                if len(body) > _MAX_REPLY_CHARS:
                    raise CallFailed(f"{self._url} sent more than {_MAX_REPLY_CHARS >> 20} MB")
        return response, hide_secrets(body)


class Tavily(_Service):
    refuses_queries = True

    def __init__(self, settings: SearchSettings) -> None:
        key = os.environ.get("TAVILY_API_KEY", "").strip()
        if not re.fullmatch("[!-~]+", key):
            raise ToolUnavailable("Tavily needs its key, and nothing else, in the variable TAVILY_API_KEY")
        url = settings.url or "https://api.tavily.com/search"
        super().__init__(settings, url, {"Authorization": f"Bearer {key}"}, settings.requests_per_minute or 100)

    def request(self, query: str, count: int) -> dict[str, Any]:
        return {"query": query, "max_results": count}

    def passages(self, reply: Any) -> list[Passage]:
        return [
            Passage((page.get("title") or "").strip(), (page["content"] or "").strip()) for page in reply["results"]
        ]


class SearchR1(_Service):
    def __init__(self, settings: SearchSettings) -> None:
        super().__init__(settings, str(settings.url), {}, settings.requests_per_minute)

    def request(self, query: str, count: int) -> dict[str, Any]:
        return {"queries": [query], "topk": count, "return_scores": True}

    def passages(self, reply: Any) -> list[Passage]:
        return [split_contents(hit["document"]["contents"]) for hit in reply["result"][0]]
