"""This module has the server's HTTP routes, and the guards in front of them."""

import asyncio
import ipaddress
import json
import secrets
from collections.abc import AsyncIterator
from typing import Any, TypeVar

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

from hybridlink.config.loader import validate
from hybridlink.errors import InputError
from hybridlink.utils.console import log
from rollout.engine.async_engine import AsyncEngine
from rollout.envs.base import ToolEnvironment
from rollout.server.completions import Completion
from rollout.server.errors import Refusal
from rollout.server.options import ServeOptions
from rollout.server.protocol import Body, Chat, Message
from rollout.server.reply import Delta, Done
from rollout.server.response_input import ResponseRequest, ResponseStore
from rollout.server.responses import ResponseWriter
from rollout.server.service import Service
from rollout.server.wire import Json
from tools.environments.environments import Environments

ROUTES = {  # Each path has its HTTP method and the name of its handler.
    "/v1/chat/completions": ("POST", "complete"),
    "/v1/responses": ("POST", "respond"),
    "/v1/models": ("GET", "models"),
    "/health": ("GET", "health"),
    "/metrics": ("GET", "metrics"),
}
B = TypeVar("B", bound=Body)
# A writer's `start`, `add`, `end` and `fail` return what a stream sends at that point, and `whole` the whole reply.
Writer = Completion | ResponseWriter
Events = AsyncIterator[tuple[int, Delta | Done]]  # Each event comes with the index of its choice.


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


class Server:
    def __init__(
        self,
        engine: AsyncEngine,
        tools: ToolEnvironment,
        options: ServeOptions,
        model: str,
        key: str | None = None,
        environments: Environments | None = None,
    ) -> None:
        self.service = Service(engine, tools, options, environments)
        self.model, self.key, self.max_body = model, key, options.max_body
        self.store = ResponseStore(options.max_stored_bytes, options.stored_responses)

    def app(self) -> Starlette:
        routes = [Route(path, getattr(self, name), methods=[method]) for path, (method, name) in ROUTES.items()]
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
        client = _client(request, asked)
        chat = asked.chat(self.store, client)

        def store(response: Json, reply: Message) -> None:
            if asked.store:  # The next request brings its own instructions.
                messages = [*chat.messages[bool(asked.instructions) :], reply]
                self.store.put(response["id"], client, messages, response["output"])

        return await self._answer(request, chat, ResponseWriter(asked, chat, self.model, store))

    def _admit(self, request: Request) -> None:
        if self.key is None:
            if not is_loopback(request.url.hostname or ""):  # A web page could point a name of its own at loopback.
                raise Refusal("without an API key, address this server as localhost", 403)
        elif not secrets.compare_digest(
            request.headers.get("authorization", "").encode(), f"Bearer {self.key}".encode()
        ):
            raise Refusal("the API key is missing or wrong", 401, "invalid_api_key")

    async def _read(self, request: Request, kind: type[B]) -> B:
        if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
            raise Refusal("send the body as application/json", 415)  # A foreign web page cannot send that type.
        body = bytearray()
        try:
            async for piece in request.stream():
                body += piece
                if len(body) > self.max_body:
                    raise Refusal(f"the body is over {self.max_body} bytes (--max-body)", 413)
            return validate(kind, json.loads(body), "request")
        except (ValueError, RecursionError, ClientDisconnect) as error:
            raise error if isinstance(error, InputError) else Refusal("the body is not JSON") from None

    async def _answer(self, request: Request, chat: Chat, writer: Writer) -> Response:
        events = self._events(request, chat)
        first = await anext(events)  # A chat that is refused gets its status before any stream starts.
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
        except Refusal as refusal:
            self.service.metrics.refused.labels(refusal.status).inc()
            yield writer.fail(refusal)
        else:
            yield writer.end()

    async def _events(self, request: Request, chat: Chat) -> Events:
        loop, events = asyncio.get_running_loop(), asyncio.Queue[Any]()

        def emit(index: int, event: Delta | Done) -> None:
            loop.call_soon_threadsafe(events.put_nowait, (index, event))

        answer = asyncio.create_task(self.service.answer(chat, _client(request, chat), emit))
        answer.add_done_callback(events.put_nowait)
        leaving = asyncio.ensure_future(request.receive())  # After the body, the only message is a disconnect.
        leaving.add_done_callback(lambda _: answer.cancel())
        try:
            while (event := await events.get()) is not answer:
                yield event
        finally:
            leaving.cancel()
        if answer.cancelled():
            raise Refusal("the client has left", 499)
        if error := answer.exception():
            raise _as_refusal(error)

    async def _refusal(self, request: Request, error: Exception) -> Response:
        refusal = _as_refusal(error)
        self.service.metrics.refused.labels(refusal.status).inc()
        response = _json(refusal.body(), refusal.status)
        response.headers.update(
            {"Retry-After": "1"} if refusal.status == 429 else getattr(error, "headers", None) or {}
        )
        return response


def _client(request: Request, body: Body) -> list[str | None]:
    """Requests share conversations and stored responses only if all of these are equal."""
    return [request.headers.get("authorization", ""), body.user, body.safety_identifier, body.cache_salt]


def _as_refusal(error: BaseException) -> Refusal:
    if isinstance(error, HTTPException):
        return Refusal(error.detail, error.status_code)
    if isinstance(error, InputError):
        return error if isinstance(error, Refusal) else Refusal(str(error))
    log.error("A turn failed: %r", error)
    return Refusal("the turn failed", 500)


def _json(body: Json, status: int = 200) -> Response:
    """Write ASCII, because a lone surrogate, which a client or the model may put in JSON, has no UTF-8."""
    return Response(json.dumps(body), status, media_type="application/json")
