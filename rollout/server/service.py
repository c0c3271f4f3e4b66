"""The service answers a chat: it admits it, continues its conversation on the engine, and remembers the result."""

import asyncio
import json
import secrets
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace

from hybridlink.data.problems import Problem
from hybridlink.episode import Episode, Observation, Prompt
from hybridlink.errors import InputError
from hybridlink.model.reading import ThoughtReader
from rollout.engine.async_engine import AsyncEngine
from rollout.engine.sequence import Request, Sequence
from rollout.envs.base import ToolEnvironment
from rollout.episode import run_turn
from rollout.server.client_tools import Answers, ClientEnvironment, answers_in
from rollout.server.conversations import Conversations, Memory
from rollout.server.errors import Refusal, context_exceeded
from rollout.server.metrics import Metrics
from rollout.server.options import ServeOptions
from rollout.server.preparation import MANY, Prepared, Preparer, Tools
from rollout.server.protocol import Chat, FunctionCall, Message, ToolCall
from rollout.server.reply import Delta, Done, Reply
from rollout.server.sessions import Session, Sessions
from tools.environments.environments import Environments

Emit = Callable[[int, Delta | Done], None]  # It gets a choice's index and event, on the engine's thread.
_LONG_CHAT = 20_000  # So many characters take about as long to tokenise as a decode step takes.


@dataclass(frozen=True)
class _Job:
    """The choices of one chat have this in common."""

    chat: Chat
    emit: Emit
    arrival: float
    scope: object  # Another request must have the same scope to continue this one's conversation.
    tools: Tools
    memory: Memory | None = None
    answers: Answers = field(default_factory=list)


class Service:
    def __init__(
        self, engine: AsyncEngine, tools: ToolEnvironment, options: ServeOptions, environments: Environments | None
    ) -> None:
        self._engine, self._tools, self._options = engine, tools, options
        self._reader, self._preparer = ThoughtReader(engine.model), Preparer(engine, options)
        self._conversations = Conversations(options.max_stored_bytes, options.conversations, engine.drop)
        self._sessions = environments and Sessions(environments, tools, options.conversations)
        self._requests = 0
        # Tokenising blocks. Long chats and grammars have their own workers, so that they delay only their like.
        self._short, self._long = ThreadPoolExecutor(1, "short"), ThreadPoolExecutor(1, "long")
        self._grammars = ThreadPoolExecutor(4, "grammar")
        self.metrics = Metrics(self.load)

    def load(self) -> dict[str, int]:
        rows, memories = len(self._engine.core.cached), self._conversations.memories
        return {"requests": self._requests, "rows": rows, "conversations": len(memories)}

    async def answer(self, chat: Chat, client: object, emit: Emit) -> None:
        """Generate all choices of a chat. Cancelling this frees their rows. `client` tells whose chat it is."""
        limit, arrival = self._options.max_requests, time.monotonic()
        if chat.n > limit:
            raise InputError(f"`n` is above --max-requests ({limit})")
        if chat.n > 1 and self._sessions:
            raise InputError("`n`: a conversation has one session of the --environment, and so one choice")
        if chat.row and not self._sessions:
            raise InputError("`row` is for an environment's `reset`, and this server has no --environment")
        if self._requests + chat.n > limit:
            raise Refusal("the server is full (--max-requests); try again later", 429, "rate_limit_exceeded")
        self._requests += chat.n
        try:
            is_long = len(chat.messages + chat.tools) > MANY or len(repr([chat.messages, chat.tools])) > _LONG_CHAT
            is_slow = chat.logprobs or self._preparer.is_constrained(chat)
            workers = self._long if is_long else self._grammars if is_slow else self._short

            async def prepare(chat: Chat, tools: Tools) -> Prepared:
                return await asyncio.wrap_future(workers.submit(self._preparer.prepare, chat, tools))

            prepared = await prepare(chat, self._tools)
            await self._engine.call(self._converse(_Job(chat, emit, arrival, client, self._tools), prepared, prepare))
        finally:
            self._requests -= chat.n

    async def _converse(
        self, job: _Job, prepared: Prepared, prepare: Callable[[Chat, Tools], Awaitable[Prepared]]
    ) -> None:
        """Find the conversation and its session, and generate. This and all that it calls run on the engine's loop."""
        chat, scope = job.chat, [job.scope, prepared.preamble, job.chat.row]
        memory, cached, answers = self._recall(chat, scope)
        job = replace(job, scope=scope, memory=memory, answers=answers)
        try:
            if not self._sessions:
                return await self._generate(job, prepared, cached)
            asked = [message.model_dump(include={"role", "content"}) for message in chat.messages]
            row = {"prompt": asked, **chat.row}
            async with self._sessions.use(memory.session if memory else None, row) as session:
                # Only now are the session's tools known, and the text that its `reset` adds to the question.
                prepared = await prepare(chat if memory else _with_opening(chat, session.opening), session)
                await self._generate(replace(job, tools=session), prepared, cached)
        finally:
            if cached:  # The first choice has taken over its KV cache, unless the request failed before that.
                self._engine.drop(cached)

    async def _generate(self, job: _Job, prepared: Prepared, cached: Sequence | None) -> None:
        chat, request = job.chat, prepared.request
        if memory := job.memory:
            if job.answers:
                request = replace(request, prompt=Prompt([], ""), round=memory.round)
            else:
                request = self._preparer.follow_up(request, chat.messages[-1].content, memory.last_id)
            prepared = replace(prepared, request=replace(request, history=memory.segments))
        choices = [
            asyncio.create_task(self._choice(job, index, prepared.choice(index), None if index else cached))
            for index in range(chat.n)
        ]
        try:
            await asyncio.gather(*choices)
        finally:
            for choice in choices:
                choice.cancel()

    def _recall(self, chat: Chat, scope: object) -> tuple[Memory | None, Sequence | None, Answers]:
        """Continue from memory if the messages add one question, or the results that the last reply waits for."""
        known = max(
            (index + 1 for index, message in enumerate(chat.messages) if message.role == "assistant"), default=0
        )
        earlier, new = chat.messages[:known], chat.messages[known:]
        awaited = ["tool"] * len(earlier[-1].tool_calls or ()) if earlier else []
        if not earlier or [message.role for message in new] != (awaited or ["user"]):
            return None, None, []
        memory, cached = self._conversations.find(scope, earlier, chat.from_text)
        if memory and {*map(repr, chat.tools)} <= {*map(repr, memory.tools)}:
            answers = answers_in(new, memory.calls)
            if answers or not awaited:
                return memory, cached, answers
        if cached:
            self._engine.drop(cached)
        return None, None, []

    async def _choice(self, job: _Job, index: int, request: Request, after: Sequence | None) -> None:
        chat, engine = job.chat, self._engine
        tools = job.memory.tools if job.memory else chat.tools
        shadowed = {tool.function.name for tool in tools}
        server_names = [name for name in job.tools.tools if name not in shadowed]
        env = ClientEnvironment(job.tools, server_names, [function.name for function in chat.callable], job.answers)
        cached_tokens = engine.core.cached.get(after, 0) if after else 0
        sequence = engine.add(request, env.tools, keep=True, after=after)
        answer_tags = self._options.answer_tags if chat.answer_tags is None else chat.answer_tags
        reply = Reply(
            sequence,
            self._reader,
            server_names,
            client_calls=bool(chat.tools),
            answer_tags=answer_tags,
            is_json=chat.reply_schema is not None,
            token_bytes=self._preparer.grammars.tokens.decode_bytes if chat.logprobs else None,
        )

        def stream(_: Sequence) -> None:
            is_first = not (reply.content or reply.reasoning)
            if delta := reply.advance():
                if is_first:
                    self.metrics.first_token.observe(time.monotonic() - job.arrival)
                job.emit(index, delta)

        given, prompt_tokens = len(sequence.segments), len(sequence.ids)
        await run_turn(engine, env, sequence, stream)
        new = sequence.segments[given:]
        if not new and sequence.end in ("invalid:prompt_overflow", "invalid:observation_overflow"):
            engine.drop(sequence)
            raise context_exceeded(max(prompt_tokens, self._preparer.context), self._preparer.context)

        asked = [call for call in sequence.calls if call.tool in env.names] if sequence.end is None else []
        calls = [
            (f"call_{secrets.token_hex(12)}" if chat.parallel_tool_calls or not place else None, call)
            for place, call in enumerate(asked)
        ]
        shown = [
            ToolCall(id=call_id, function=FunctionCall(name=call.tool, arguments=_as_json(call.arguments)))
            for call_id, call in calls
            if call_id
        ]
        message = Message(
            role="assistant", content=reply.content, reasoning_content=reply.reasoning, tool_calls=shown or None
        )
        turn = Episode([part for part in new if not isinstance(part, Observation) or reply.shows(part)], sequence.end)
        prompt_tokens += sum(len(part.ids) for part in Episode(new[: len(request.round)]).of_type(Observation))
        done = Done(message, turn, prompt_tokens, cached_tokens, turn.kv_positions - reply.spoken_tokens)
        # A model that was not trained here is used to histories without their reasoning.
        needed = bool(turn.tool_calls or (engine.model.agent_config and done.reasoning_tokens))
        session = job.tools if isinstance(job.tools, Session) and job.tools.has_state else None
        needed |= bool(session or (job.memory and job.memory.needed))
        memory = Memory((*sequence.segments,), sequence.ids[-1], sequence.round, tools, calls, needed)
        memory = replace(memory, session=session, session_calls=session.calls) if session else memory
        self._conversations.keep(job.scope, [*chat.messages, message], memory, sequence)
        self.metrics.count(done, time.monotonic() - job.arrival)
        job.emit(index, done)


def _with_opening(chat: Chat, opening: str) -> Chat:
    """Add the text of an environment's `reset` to the last user message, as training does."""
    if not opening:
        return chat
    *earlier, last = (
        chat.messages if chat.messages[-1].role == "user" else [*chat.messages, Message(role="user", content="")]
    )
    question = Message(role="user", content=str(Problem("", last.content, ()).prompt(opening)))
    return chat.model_copy(update={"messages": [*earlier, question]})


def _as_json(arguments: object) -> str:
    return json.dumps(arguments, ensure_ascii=False)
