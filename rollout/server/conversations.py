"""The server remembers each conversation's thoughts, which its messages do not hold, and finds them again."""

import hashlib
import json
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from hybridlink.episode import Observation, Prompt, Segment, Thought
from hybridlink.markup import Call
from hybridlink.model.messages import read_arguments
from rollout.engine.sequence import Round, Sequence
from rollout.server.errors import Refusal
from rollout.server.protocol import Message, Tool
from rollout.server.sessions import Session
from rollout.server.store import Store

_LEDGER_KEYS = 200_000  # Each takes about 400 bytes.
_TOKEN_BYTES, _SEGMENT_BYTES = 80, 1000  # Python takes about this much for an id with its log-prob, and for a segment.
_ADVICE = 'Start the conversation again, or send `"from_text": true` to go on from its messages alone.'


@dataclass(frozen=True)
class Memory:
    """A turn can be continued from this, with or without its KV cache."""

    segments: tuple[Segment, ...]
    last_id: int
    round: Round
    tools: list[Tool]  # The prompt shows these tools of the client.
    calls: list[tuple[str | None, Call]]  # The turn waits for these calls. Each has the id that the client got, if any.
    needed: bool  # The model would miss something if it saw only the messages.
    session: Session | None = None
    session_calls: int = 0  # The session had run this many calls when the turn ended.


class _Entry(NamedTuple):
    key: bytes  # The memory is stored under this key.
    results: bytes | None  # This digest of the tool results is None once two different ones have been seen.
    reasoning: bytes
    needed: bool


class Conversations:
    """A memory holds what the server's tools returned, and messages do not, so equal messages may be two clients'.

    A conversation therefore has two keys, with and without the `reasoning_content` that shows those results. A key
    that has stood for two different sets of results opens neither. The ledger of keys outlasts the memories, so that
    a conversation that was evicted is refused, and not answered without its thoughts.
    """

    def __init__(self, max_bytes: int, max_cached: int, drop: Callable[[Sequence], None]) -> None:
        self.memories = Store[Memory](max_bytes, _size)
        self._max_cached, self._drop = max_cached, drop
        self._cached: OrderedDict[bytes, Sequence] = OrderedDict()  # These may still have pages in the KV cache.
        self._ledger: OrderedDict[bytes, _Entry] = OrderedDict()

    def find(self, scope: Any, messages: list[Message], from_text: bool) -> tuple[Memory | None, Sequence | None]:
        """Return the memory of the conversation that ended with these messages, and hand over its cached sequence.

        `scope` is all else that must be equal. A needed memory that is gone is an error, unless `from_text` is set.
        """
        entry = next(filter(None, map(self._ledger.get, _keys(scope, messages))), None)
        if entry is None:
            return None, None
        if entry.results is None:
            problem = (
                "Two conversations had these messages and different tool results. To tell them apart, send each "
                "reply's `reasoning_content` back, or give each client its own `user`."
            )
        elif _reasoning(messages[-1]) and _digest(_reasoning(messages[-1])) != entry.reasoning:
            return None, None  # The reply was edited, or came from another server.
        elif not (memory := self.memories.get(entry.key)):
            problem = "The server no longer has this conversation's thoughts and tool results (--max-stored-bytes)."
        elif memory.session and (memory.session.closed or memory.session.calls != memory.session_calls):
            problem = "This conversation's environment has moved on since that reply, or was closed (--conversations)."
        else:
            return memory, self._cached.pop(entry.key, None)
        if entry.needed and not from_text:
            raise Refusal(f"{problem} {_ADVICE}", 410, "thoughts_unavailable", "messages")
        return None, None

    def keep(self, scope: Any, messages: list[Message], memory: Memory, sequence: Sequence) -> None:
        exact, plain = _keys(scope, messages)
        results = [part.text for part in memory.segments if isinstance(part, Observation)]
        results += [memory.session.opening] if memory.session else []
        entry = _Entry(exact, _digest(results), _digest(_reasoning(messages[-1])), memory.needed)
        for key in (exact, plain):
            same = self._ledger.pop(key, entry).results == entry.results
            self._ledger[key] = entry if same else entry._replace(results=None, needed=True)
        while len(self._ledger) > _LEDGER_KEYS:
            self._ledger.popitem(last=False)
        self.memories.put(exact, memory, [*memory.segments, memory.tools])
        if twin := self._cached.pop(exact, None):
            self._drop(twin)
        self._cached[exact] = sequence
        if len(self._cached) > self._max_cached:
            self._drop(self._cached.popitem(last=False)[1])


def _size(part: Segment | list[Tool]) -> int:
    """Estimate the bytes that a part of a memory takes."""
    if isinstance(part, list):
        return _SEGMENT_BYTES + 4 * len(repr(part))
    size = _SEGMENT_BYTES + _TOKEN_BYTES * len(part.ids) + len(part.text)
    if isinstance(part, Thought) and part.latents is not None:
        return size + part.latents.nbytes
    return size + (4 * len(repr([part.messages, part.tools])) if isinstance(part, Prompt) else 0)


def _keys(scope: Any, messages: list[Message]) -> tuple[bytes, bytes]:
    """Digest the messages with and without their reasoning. Trimmed text and rewritten JSON change neither digest."""
    plain = _digest([scope, *map(_essence, messages)])
    return _digest([plain.hex(), *map(_reasoning, messages)]), plain


def _reasoning(message: Message) -> str:
    return (message.reasoning_content or "").strip()


def _essence(message: Message) -> list[Any]:
    calls = [
        (call.id, call.function.name, read_arguments(call.function.arguments)) for call in message.tool_calls or ()
    ]
    return [message.role.replace("developer", "system"), message.content.strip(), calls, message.tool_call_id]


def _digest(value: Any) -> bytes:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).digest()
