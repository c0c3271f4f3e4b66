"""The thread that owns the engine: it takes chats in, steps them as one batch, and remembers conversations."""

import json
import queue
import secrets
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace

from hybridlink.episode import Episode, Observation, Prompt
from hybridlink.errors import InputError
from hybridlink.markup import Call
from hybridlink.model.reading import ThoughtReader
from hybridlink.utils.console import log
from rollout.engine.sequence import Mode, Request, Sequence
from rollout.envs.loop import AgentLoop
from rollout.envs.rollout import next_turn
from rollout.options import Generation
from rollout.server.client_tools import Answers, ClientEnvironment, answers_in
from rollout.server.conversations import Conversations, Kept
from rollout.server.job import Done, Job
from rollout.server.metrics import Metrics
from rollout.server.preparation import MANY_MESSAGES, Preparer, too_long
from rollout.server.protocol import Chat, FunctionCall, Message, Tool, ToolCall
from rollout.server.reply import Reply

_PATIENCE = 0.02  # seconds for which tools may keep new chats waiting
_LONG_CHAT = 20_000  # characters, which take about as long to tokenise as a decode step takes


@dataclass
class _Turn:
    sequence: Sequence
    environment: ClientEnvironment
    reply: Reply
    tools: list[Tool]  # the client's, as the prompt shows them
    scope: object  # what another request must have in common with this one, to go on from its memory
    given: int  # segments
    prompt_tokens: int
    cached_tokens: int
    has_output: bool = False


class Service:
    def __init__(
        self, engine: AgentLoop, options: Generation, max_requests: int, conversations: int, answer_tags: bool = True
    ) -> None:
        self._engine, self._max_requests, self._answer_tags = engine, max_requests, answer_tags
        self._reader, self._preparer = ThoughtReader(engine.model), Preparer(engine, options)
        self._jobs: set[Job] = set()  # from `offer` to their end; no other thread than its caller's adds any
        self._arrivals: queue.SimpleQueue[tuple[Job, Request]] = queue.SimpleQueue()
        # Long chats and grammars are prepared in queues of their own, so that they delay only their like.
        self._short, self._long = ThreadPoolExecutor(1, "short"), ThreadPoolExecutor(1, "long")
        self._grammars = ThreadPoolExecutor(4, "grammar")
        self._turns: dict[Job, _Turn] = {}
        self._conversations = Conversations(conversations, engine.drop)
        self.metrics = Metrics(self.load)
        threading.Thread(target=self._work, name="engine", daemon=True).start()

    def offer(self, *jobs: Job) -> bool:
        """The choices of one chat. False if there is no place for them all."""
        if len(jobs) > self._max_requests:
            raise InputError(f"`n` is above --max-requests ({self._max_requests})")
        if len(self._jobs) + len(jobs) > self._max_requests:
            return False
        chat = jobs[0].chat
        is_long = len(chat.messages) > MANY_MESSAGES or len(repr([chat.messages, chat.tools])) > _LONG_CHAT
        is_slow = chat.logprobs or self._preparer.is_constrained(chat)
        self._jobs.update(jobs)
        (self._long if is_long else self._grammars if is_slow else self._short).submit(self._prepare, jobs)
        return True

    def load(self) -> dict[str, int]:
        return {
            "requests": len(self._jobs),
            "rows": len(self._engine.cached),
            "conversations": len(self._conversations),
        }

    def _prepare(self, jobs: tuple[Job, ...]) -> None:
        try:
            if jobs[0].abandoned:
                raise ConnectionAbortedError
            prepared = self._preparer.prepare(jobs[0].chat)
            arrivals = [(job, prepared.choice(index)) for index, job in enumerate(jobs)]
        except Exception as error:
            self._jobs.difference_update(jobs)
            for job in jobs:
                job.emit(error)
        else:
            for arrival in arrivals:
                self._arrivals.put(arrival)

    def _work(self) -> None:
        while True:
            while not (self._turns and self._arrivals.empty()):
                job, request = self._arrivals.get()
                with self._alone(job):
                    self._turns[job] = self._start(job, request)
            try:
                self._engine.step(_PATIENCE)
            except Exception as error:  # the batch is lost, but the next one may be served
                log.exception("The engine failed.")
                for job in list(self._turns):
                    self._end(job, error)
                self._engine.reset_cache()
            for job in list(self._turns):
                with self._alone(job):
                    self._report(job)

    @contextmanager
    def _alone(self, job: Job) -> Iterator[None]:
        """An error here ends this job and no other."""
        try:
            yield
        except Exception as error:
            self._end(job, error)

    def _start(self, job: Job, request: Request) -> _Turn:
        chat, system = job.chat, [one for one in request.prompt.messages[:1] if one["role"] == "system"]
        scope = [job.client, chat.user, chat.safety_identifier, chat.cache_salt, system]  # the density is in the last
        kept, request, answers = self._recall(chat, scope, request)
        before = kept.sequence if kept else None
        cached = self._engine.cached.get(before, 0) if before else 0
        names = [function.name for function in chat.callable]
        environment = ClientEnvironment(self._engine.default_environment, names, answers)
        sequence = self._engine.submit(request, keep=True, after=before, environment=environment)
        if sequence.end:
            raise too_long(len(sequence.ids))
        tools = kept.tools if kept else chat.tools
        answer_tags = self._answer_tags if chat.answer_tags is None else chat.answer_tags
        reply = Reply(
            sequence,
            self._reader,
            self._engine.tools.keys() - {tool.function.name for tool in tools},
            client_calls=bool(chat.tools),
            answer_tags=answer_tags or chat.reply_schema is not None,  # in JSON, a tag is part of a string
            token_bytes=self._preparer.grammars.tokens.decode_bytes if chat.logprobs else None,
        )
        return _Turn(sequence, environment, reply, tools, scope, len(sequence.segments), len(sequence.ids), cached)

    def _recall(self, chat: Chat, scope: object, request: Request) -> tuple[Kept | None, Request, Answers]:
        """The request that goes on from working memory, if the messages add one question or the awaited results."""
        messages = chat.messages
        known = max((index + 1 for index, one in enumerate(messages) if one.role == "assistant"), default=0)
        kept, new = self._conversations.find(scope, messages[:known]), messages[known:]
        if kept and all(tool in kept.tools for tool in chat.tools):
            if not kept.calls and [message.role for message in new] == ["user"]:
                return kept, next_turn(kept.sequence, new[0].content, request), []
            if kept.calls and (answers := answers_in(new, kept.calls)):
                history, prompt = (*kept.sequence.segments,), Prompt([], "")
                return kept, replace(request, history=history, prompt=prompt, round=kept.sequence.round), answers
        return None, request, []

    def _report(self, job: Job) -> None:
        turn = self._turns[job]
        sequence = turn.sequence
        if job.abandoned:
            return self._end(job, ConnectionAbortedError())
        if turn.environment.asked:  # the client may never come back, so its memory gives way as a finished turn's does
            sequence.pause()
        if delta := turn.reply.advance():
            if not turn.has_output:
                self.metrics.first_token.observe(time.monotonic() - job.arrival)
            turn.has_output = True
            job.emit(delta)
        if sequence.error:
            raise sequence.error
        if sequence.mode is Mode.DONE:
            self._end(job, self._finish(job, turn))

    def _finish(self, job: Job, turn: _Turn) -> Done:
        chat, sequence, reply = job.chat, turn.sequence, turn.reply
        waiting = sequence.calls if turn.environment.asked else []
        asked = [call for call in waiting if call.tool in turn.environment.names]
        calls = [
            (f"call_{secrets.token_hex(12)}" if chat.parallel_tool_calls or not index else None, call)
            for index, call in enumerate(asked)
        ]
        shown = [ToolCall(id=call_id, function=_function(call)) for call_id, call in calls if call_id]
        message = Message(
            role="assistant", content=reply.content, reasoning_content=reply.reasoning, tool_calls=shown or None
        )
        new = sequence.segments[turn.given :]
        own = Episode([part for part in new if not isinstance(part, Observation) or reply.shows(part)], sequence.end)
        given = sum(len(part.ids) for part in Episode(new[: len(sequence.request.round)]).of_type(Observation))
        done = Done(
            message, own, turn.prompt_tokens + given, turn.cached_tokens, own.forward_passes - reply.spoken_tokens
        )
        self.metrics.count(done, time.monotonic() - job.arrival)
        kept = Kept(sequence, turn.tools, calls, reply.reasoning)
        self._conversations.keep(turn.scope, [*chat.messages, message], kept)
        return done

    def _end(self, job: Job, outcome: Done | Exception) -> None:
        if (turn := self._turns.pop(job, None)) and not isinstance(outcome, Done):
            self._engine.drop(turn.sequence)
        self._jobs.discard(job)
        job.emit(outcome)


def _function(call: Call) -> FunctionCall:
    return FunctionCall(name=call.tool, arguments=json.dumps(call.arguments, ensure_ascii=False))
