"""The thread that owns the engine: it takes chats in, steps them as one batch, and remembers conversations."""

import hashlib
import json
import queue
import secrets
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace

from hybridlink.episode import Episode, Segment
from hybridlink.errors import InputError
from hybridlink.model.reading import ThoughtReader
from hybridlink.utils.console import log
from rollout.agent import make_request
from rollout.engine.sequence import Request, Sequence
from rollout.envs.loop import AgentLoop
from rollout.envs.rollout import next_turn
from rollout.options import Generation
from rollout.server.protocol import Chat
from rollout.server.reply import CONTENT, Reply

_PATIENCE = 0.02  # seconds for which tools may keep new chats waiting
_LONG_CHAT = 20_000  # characters, which take about as long to tokenise as a decode step takes


@dataclass(frozen=True)
class Done:
    turn: Episode
    prompt_tokens: int
    cached_tokens: int  # of those, the ones that working memory still held


Event = dict[str, str] | Done | Exception  # a piece of the reply, or the job's end


class Job:
    def __init__(self, chat: Chat, emit: Callable[[Event], None]) -> None:
        self.chat, self.emit = chat, emit
        self.abandoned = False  # set from any thread


@dataclass
class _Turn:
    sequence: Sequence
    reply: Reply
    prompt_tokens: int
    cached_tokens: int
    content: str = ""


class Service:
    def __init__(self, engine: AgentLoop, options: Generation, max_requests: int, conversations: int) -> None:
        self._engine, self._options, self._capacity = engine, options, conversations
        self._reader = ThoughtReader(engine.model)
        self._places = threading.BoundedSemaphore(max_requests)
        self._arrivals: queue.SimpleQueue[tuple[Job, Request]] = queue.SimpleQueue()
        # Tokenising happens beside the engine, and long chats queue apart, so that they delay only each other.
        self._short_chats, self._long_chats = ThreadPoolExecutor(1, "short"), ThreadPoolExecutor(1, "long")
        self._turns: dict[Job, _Turn] = {}
        self._conversations: OrderedDict[bytes, Sequence] = OrderedDict()  # least recently used first
        threading.Thread(target=self._work, name="engine", daemon=True).start()

    def offer(self, job: Job) -> bool:
        """False if there is no place for it."""
        if taken := self._places.acquire(blocking=False):
            is_long = sum(len(message.content) for message in job.chat.messages) > _LONG_CHAT
            (self._long_chats if is_long else self._short_chats).submit(self._tokenise, job)
        return taken

    def load(self) -> dict[str, int]:
        requests, sequences = len(self._turns) + self._arrivals.qsize(), len(self._engine.cached)
        return {"requests": requests, "rows": sequences, "conversations": len(self._conversations)}

    def _tokenise(self, job: Job) -> None:
        try:
            if job.abandoned:
                raise ConnectionAbortedError
            request = self._request(job.chat)
            length = Episode([*request.history, request.prompt]).length
            if length >= min(self._engine.model.max_context, self._options.max_context or length + 1):
                raise _too_long(length)
            self._arrivals.put((job, request))
        except Exception as error:
            self._places.release()
            job.emit(error)

    def _request(self, chat: Chat) -> Request:
        """From the text alone, as is needed when the earlier thoughts are lost, or were never ours."""
        options, renderer = self._options, self._engine.model.renderer
        budget = min(options.budget, chat.max_completion_tokens or chat.max_tokens or options.budget)
        rules = options.rules.model_copy(update={"budget": budget})
        sampling = options.sampling.model_copy(update=chat.sampling)
        seed = secrets.randbits(62) if chat.seed is None else chat.seed
        system = options.system_prompt if chat.system is None else chat.system
        request = make_request(self._engine.model, chat.turns[0], rules, sampling, seed, system)
        history: list[Segment] = []
        prompt = request.prompt
        for reply, question in zip(chat.turns[1::2], chat.turns[2::2], strict=True):
            history += [prompt, renderer.earlier_reply(reply, prompt.opens_think)]
            prompt = renderer.follow_up(question, renderer.end_of_turn)
        return replace(request, history=(*history,), prompt=prompt)

    def _work(self) -> None:
        while True:
            while not (self._turns and self._arrivals.empty()):
                job, request = self._arrivals.get()
                with self._alone(job):
                    self._turns[job] = self._start(job.chat, request)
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

    def _start(self, chat: Chat, request: Request) -> _Turn:
        before = self._conversations.get(key := _key(chat.system, chat.turns[:-1]))
        if before:
            self._conversations.move_to_end(key)
            request = next_turn(before, chat.turns[-1], request)
        cached = self._engine.cached.get(before, 0) if before else 0
        sequence = self._engine.submit(request, keep=True, after=before)
        if sequence.end:
            raise _too_long(len(sequence.ids))
        return _Turn(sequence, Reply(sequence, self._reader, self._engine.tools), len(sequence.ids), cached)

    def _report(self, job: Job) -> None:
        turn = self._turns[job]
        if job.abandoned:
            return self._end(job, ConnectionAbortedError())
        if delta := turn.reply.advance():
            turn.content += delta.get(CONTENT, "")
            job.emit(delta)
        if turn.sequence.error:
            raise turn.sequence.error
        if turn.sequence.end:
            self._remember(_key(job.chat.system, [*job.chat.turns, turn.content]), turn.sequence)
            self._end(job, Done(turn.sequence.episode().last_turn(), turn.prompt_tokens, turn.cached_tokens))

    def _remember(self, key: bytes, sequence: Sequence) -> None:
        if twin := self._conversations.pop(key, None):
            self._engine.drop(twin)
        self._conversations[key] = sequence
        if len(self._conversations) > self._capacity:
            self._engine.drop(self._conversations.popitem(last=False)[1])

    def _end(self, job: Job, outcome: Done | Exception) -> None:
        if (turn := self._turns.pop(job, None)) and not isinstance(outcome, Done):
            self._engine.drop(turn.sequence)
        self._places.release()
        job.emit(outcome)


def _too_long(positions: int) -> InputError:
    return InputError(f"the messages take {positions} positions or more, which is more than the context holds")


def _key(system: str | None, turns: list[str]) -> bytes:
    return hashlib.sha256(json.dumps([system, *map(str.strip, turns)]).encode()).digest()
