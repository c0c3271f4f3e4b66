"""The HTTP side: routes, guards, and OpenAI's shapes of reply."""

import asyncio
import ipaddress
import json
import secrets
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

from hybridlink.config.loader import validate
from hybridlink.errors import InputError
from hybridlink.utils.console import log
from rollout.server.protocol import Chat
from rollout.server.reply import CONTENT, REASONING
from rollout.server.service import Done, Event, Job, Service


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

    def app(self) -> Starlette:
        routes = [Route("/v1/chat/completions", self.complete, methods=["POST"])]
        routes += [Route("/v1/models", self.models), Route("/health", self.health)]
        return Starlette(routes=routes, exception_handlers={HTTPException: _refusal})

    async def health(self, request: Request) -> Response:
        return JSONResponse(self.service.load())

    async def models(self, request: Request) -> Response:
        self._admit(request)
        card = {"id": self.model, "object": "model", "created": 0, "owned_by": "hybridlink"}
        return JSONResponse({"object": "list", "data": [card]})

    async def complete(self, request: Request) -> Response:
        self._admit(request)
        chat = await self._read(request)
        events = self._events(request, chat)
        first = await anext(events)  # a chat that is refused gets its status before any stream starts
        head = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time()), "model": self.model}
        if chat.stream:
            with_usage = bool(chat.stream_options and chat.stream_options.include_usage)
            return StreamingResponse(_stream(head, first, events, with_usage), media_type="text/event-stream")
        *deltas, done = first, *[event async for event in events]
        assert isinstance(done, Done)
        texts = {
            key: "".join(one.get(key, "") for one in deltas if isinstance(one, dict)) for key in (CONTENT, REASONING)
        }
        choice = {"index": 0, "message": {"role": "assistant", **texts}, **_ending(done)}
        return JSONResponse(head | {"object": "chat.completion", "choices": [choice], "usage": _usage(done)})

    def _admit(self, request: Request) -> None:
        if self.key is None:
            if not is_loopback(request.url.hostname or ""):  # a web page could point a name of its own at loopback
                raise HTTPException(403, "without an API key, address this server as localhost")
        elif not secrets.compare_digest(
            request.headers.get("authorization", "").encode(), f"Bearer {self.key}".encode()
        ):
            raise HTTPException(401, "the API key is missing or wrong")

    async def _read(self, request: Request) -> Chat:
        if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
            raise HTTPException(415, "send the body as application/json")  # which a foreign web page cannot
        body = bytearray()
        try:
            async for piece in request.stream():
                body += piece
                if len(body) > self.max_body:
                    raise HTTPException(413, f"the body is over {self.max_body} bytes (--max-body)")
            return validate(Chat, json.loads(body), "request")
        except (ValueError, RecursionError, ClientDisconnect) as error:
            raise HTTPException(400, str(error) if isinstance(error, InputError) else "the body is not JSON") from None

    async def _events(self, request: Request, chat: Chat) -> AsyncIterator[dict[str, str] | Done]:
        loop, events = asyncio.get_running_loop(), asyncio.Queue[Event]()

        def emit(event: Event) -> None:
            loop.call_soon_threadsafe(events.put_nowait, event)

        if not self.service.offer(job := Job(chat, emit)):
            raise HTTPException(429, "the server is full (--max-requests); try again later", {"Retry-After": "1"})
        leaving = asyncio.ensure_future(request.receive())  # after the body, the only message is a disconnect
        leaving.add_done_callback(lambda _: setattr(job, "abandoned", True))
        try:
            while isinstance(event := await events.get(), dict):
                yield event
        finally:
            leaving.cancel()
        if isinstance(event, InputError):
            raise HTTPException(400, str(event))
        if isinstance(event, Exception):
            if not job.abandoned:
                log.error("A turn failed: %r", event)
            raise HTTPException(500, "the turn failed")
        yield event


async def _stream(
    head: dict[str, Any], first: dict[str, str] | Done, rest: AsyncIterator[dict[str, str] | Done], with_usage: bool
) -> AsyncIterator[str]:
    def line(*choices: dict[str, Any], **more: Any) -> str:
        indexed = [{"index": 0, "finish_reason": None, **choice} for choice in choices]
        return f"data: {json.dumps(head | {'object': 'chat.completion.chunk', 'choices': indexed, **more})}\n\n"

    yield line({"delta": {"role": "assistant", CONTENT: ""}})
    event = first
    try:
        while not isinstance(event, Done):
            yield line({"delta": event})
            event = await anext(rest)
    except HTTPException as error:
        yield f"data: {json.dumps(_error(error))}\n\n"
        return
    yield line({"delta": {}, **_ending(event)}) + line(usage=_usage(event)) * with_usage + "data: [DONE]\n\n"


def _ending(done: Done) -> dict[str, Any]:
    return {"finish_reason": "stop" if done.turn.end == "eos" else "length", "end_reason": done.turn.end}


def _usage(done: Done) -> dict[str, Any]:
    turn = done.turn
    return {
        "prompt_tokens": done.prompt_tokens,
        "prompt_tokens_details": {"cached_tokens": done.cached_tokens},
        "completion_tokens": turn.forward_passes,
        "total_tokens": done.prompt_tokens + turn.forward_passes,
        **{count: getattr(turn, count) for count in ("text_tokens", "latent_steps", "tool_calls")},
    }


def _error(error: HTTPException) -> dict[str, Any]:
    kind = "server_error" if error.status_code >= 500 else "invalid_request_error"
    return {"error": {"message": error.detail, "type": kind, "param": None, "code": error.status_code}}


async def _refusal(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    return JSONResponse(_error(error), error.status_code, error.headers)
