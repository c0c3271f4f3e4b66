"""The thread that owns the engine: it takes chats in, steps them as one batch, and remembers conversations."""

import hashlib
import json
import queue
import secrets
import threading
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, replace

from hybridlink.episode import Episode, Segment
from hybridlink.errors import InputError
from hybridlink.model.reading import ThoughtReader
from hybridlink.utils.console import log
from rollout.agent import make_request
from rollout.engine.engine import Engine
from rollout.engine.sequence import Request, Sequence
from rollout.options import Generation
from rollout.server.protocol import Chat
from rollout.server.reply import CONTENT, Reply

_PATIENCE = 0.02  # seconds for which tools may keep new chats waiting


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
    def __init__(self, engine: Engine, options: Generation, max_requests: int, conversations: int) -> None:
        self._engine, self._options, self._capacity = engine, options, conversations
        self._reader = ThoughtReader(engine.model)
        self._places = threading.BoundedSemaphore(max_requests)
        self._arrivals: queue.SimpleQueue[Job] = queue.SimpleQueue()
        self._turns: dict[Job, _Turn] = {}
        self._conversations: OrderedDict[bytes, Sequence] = OrderedDict()  # least recently used first
        threading.Thread(target=self._work, name="engine", daemon=True).start()

    def offer(self, job: Job) -> bool:
        """False if there is no place for it."""
        if taken := self._places.acquire(blocking=False):
            self._arrivals.put(job)
        return taken

    def load(self) -> dict[str, int]:
        requests, rows = len(self._turns) + self._arrivals.qsize(), len(self._engine.memory.lengths)
        return {"requests": requests, "rows": rows, "conversations": len(self._conversations)}

    def _work(self) -> None:
        while True:
            while not (self._turns and self._arrivals.empty()):
                job = self._arrivals.get()
                try:
                    self._turns[job] = self._start(job.chat)
                except Exception as error:
                    self._end(job, error)
            try:
                self._engine.step(_PATIENCE)
                for job in list(self._turns):
                    self._report(job)
            except Exception as error:  # the batch is lost, but the next one may be served
                log.exception("The engine failed.")
                for job in list(self._turns):
                    self._end(job, error)
                self._engine.reset_cache()

    def _start(self, chat: Chat) -> _Turn:
        before = self._conversations.get(key := _key(chat.system, chat.turns[:-1]))
        if before:
            self._conversations.move_to_end(key)
        cached = self._engine.memory.lengths.get(before, 0)
        sequence = self._engine.submit(self._request(chat, before), keep=True, after=before)
        if sequence.end:
            raise InputError(f"the messages take {len(sequence.ids)} positions, which is more than the context holds")
        return _Turn(sequence, Reply(sequence, self._reader, self._engine.tools), len(sequence.ids), cached)

    def _request(self, chat: Chat, before: Sequence | None) -> Request:
        options, renderer = self._options, self._engine.model.renderer
        asked = chat.model_dump(include={"temperature", "top_p"}, exclude_none=True)
        budget = min(options.budget, chat.max_completion_tokens or chat.max_tokens or options.budget)
        rules, sampling = options.rules.model_copy(update={"budget": budget}), options.sampling.model_copy(update=asked)
        seed = secrets.randbits(62) if chat.seed is None else chat.seed
        system = options.system_prompt if chat.system is None else chat.system
        request = make_request(self._engine.model, chat.turns[0], rules, sampling, seed, system)
        if before:
            return replace(
                request, history=(*before.segments,), prompt=renderer.follow_up(chat.turns[-1], before.ids[-1])
            )
        history: list[Segment] = []  # from the text alone: the earlier thoughts are lost, or were never ours
        prompt = request.prompt
        for reply, question in zip(chat.turns[1::2], chat.turns[2::2], strict=True):
            history += [prompt, renderer.earlier_reply(reply, prompt.opens_think)]
            prompt = renderer.follow_up(question, renderer.end_of_turn)
        return replace(request, history=(*history,), prompt=prompt)

    def _report(self, job: Job) -> None:
        turn = self._turns[job]
        if job.abandoned:
            return self._end(job, ConnectionAbortedError())
        if delta := turn.reply.advance():
            turn.content += delta.get(CONTENT, "")
            job.emit(delta)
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


def _key(system: str | None, turns: list[str]) -> bytes:
    return hashlib.sha256(json.dumps([system, *map(str.strip, turns)]).encode()).digest()
