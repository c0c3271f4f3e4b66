"""The HTTP side: routes and guards."""

import asyncio
import functools
import ipaddress
import json
import secrets
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import TypeVar

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

from hybridlink.config.loader import validate
from hybridlink.errors import InputError
from hybridlink.utils.console import log
from rollout.server.completions import Completion
from rollout.server.job import Done, Event, Job
from rollout.server.protocol import Body, Chat, Message
from rollout.server.reply import Delta
from rollout.server.responses import ResponseRequest, ResponseWriter, Store
from rollout.server.service import Service
from rollout.server.wire import Json, Writer, error_body

B = TypeVar("B", bound=Body)
Events = AsyncIterator[tuple[int, Delta | Done]]  # each with the index of its choice


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


@dataclass(frozen=True)
class Server:
    service: Service
    model: str
    key: str | None
    max_body: int
    store: Store = field(default_factory=lambda: Store(0))

    def app(self) -> Starlette:
        routes = [Route("/v1/chat/completions", self.complete, methods=["POST"])]
        routes += [Route("/v1/responses", self.respond, methods=["POST"]), Route("/v1/models", self.models)]
        routes += [Route("/health", self.health), Route("/metrics", self.metrics)]
        return Starlette(routes=routes, exception_handlers={HTTPException: self._refusal, InputError: self._refusal})

    async def health(self, request: Request) -> Response:
        return JSONResponse(self.service.load())

    async def metrics(self, request: Request) -> Response:
        self._admit(request)
        return Response(generate_latest(self.service.metrics.registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    async def models(self, request: Request) -> Response:
        self._admit(request)
        card = {"id": self.model, "object": "model", "created": 0, "owned_by": "hybridlink"}
        return JSONResponse({"object": "list", "data": [card]})

    async def complete(self, request: Request) -> Response:
        self._admit(request)
        chat = await self._read(request, Chat)
        return await self._answer(request, chat, Completion(chat, self.model))

    async def respond(self, request: Request) -> Response:
        self._admit(request)
        asked = await self._read(request, ResponseRequest)
        chat = asked.chat(self.store.get(asked.previous_response_id))

        def store(response_id: str, reply: Message) -> None:
            if asked.store:  # the next request brings its own instructions
                self.store.put(response_id, [*chat.messages[bool(asked.instructions) :], reply])

        return await self._answer(request, chat, ResponseWriter(asked, self.model, store))

    def _admit(self, request: Request) -> None:
        if self.key is None:
            if not is_loopback(request.url.hostname or ""):  # a web page could point a name of its own at loopback
                raise HTTPException(403, "without an API key, address this server as localhost")
        elif not secrets.compare_digest(
            request.headers.get("authorization", "").encode(), f"Bearer {self.key}".encode()
        ):
            raise HTTPException(401, "the API key is missing or wrong")

    async def _read(self, request: Request, kind: type[B]) -> B:
        if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
            raise HTTPException(415, "send the body as application/json")  # which a foreign web page cannot
        body = bytearray()
        try:
            async for piece in request.stream():
                body += piece
                if len(body) > self.max_body:
                    raise HTTPException(413, f"the body is over {self.max_body} bytes (--max-body)")
            return validate(kind, json.loads(body), "request")
        except (ValueError, RecursionError, ClientDisconnect) as error:
            raise HTTPException(400, str(error) if isinstance(error, InputError) else "the body is not JSON") from None

    async def _answer(self, request: Request, chat: Chat, writer: Writer) -> Response:
        events = self._events(request, chat)
        first = await anext(events)  # a chat that is refused gets its status before any stream starts
        if chat.stream:
            return StreamingResponse(self._stream(writer, first, events), media_type="text/event-stream")
        writer.add(*first)
        async for event in events:
            writer.add(*event)
        return _json(writer.whole())

    async def _stream(self, writer: Writer, first: tuple[int, Delta | Done], rest: Events) -> AsyncIterator[str]:
        yield writer.start() + writer.add(*first)
        try:
            async for event in rest:
                yield writer.add(*event)
        except HTTPException as error:
            self.service.metrics.refused.labels(error.status_code).inc()
            yield writer.fail(error.status_code, error.detail)
        else:
            yield writer.end()

    async def _events(self, request: Request, chat: Chat) -> Events:
        loop, events = asyncio.get_running_loop(), asyncio.Queue[tuple[int, Event]]()

        def emit(index: int, event: Event) -> None:
            loop.call_soon_threadsafe(events.put_nowait, (index, event))

        def abandon(_: object) -> None:
            for job in jobs:
                job.abandoned = True

        client = request.headers.get("authorization", "")
        jobs = [Job(chat, functools.partial(emit, index), client) for index in range(chat.n)]
        if not self.service.offer(*jobs):
            raise HTTPException(429, "the server is full (--max-requests); try again later", {"Retry-After": "1"})
        leaving = asyncio.ensure_future(request.receive())  # after the body, the only message is a disconnect
        leaving.add_done_callback(abandon)
        try:
            unfinished = len(jobs)
            while unfinished:
                index, event = await events.get()
                if isinstance(event, Exception):
                    raise _as_status(event, jobs[index])
                unfinished -= isinstance(event, Done)
                yield index, event
        finally:
            leaving.cancel()

    async def _refusal(self, request: Request, error: Exception) -> Response:
        refusal = error if isinstance(error, HTTPException) else HTTPException(400, str(error))
        self.service.metrics.refused.labels(refusal.status_code).inc()
        response = _json(error_body(refusal.status_code, refusal.detail), refusal.status_code)
        response.headers.update(refusal.headers or {})
        return response


def _as_status(error: Exception, job: Job) -> HTTPException:
    if isinstance(error, InputError):
        return HTTPException(400, str(error))
    if job.abandoned:
        return HTTPException(499, "the client has left")
    log.error("A turn failed: %r", error)
    return HTTPException(500, "the turn failed")


def _json(body: Json, status: int = 200) -> Response:
    """In ASCII: a lone surrogate, which a client or the model may write in JSON, has no UTF-8."""
    return Response(json.dumps(body), status, media_type="application/json")
